//! Protobuf on gRPC, without the copies that the stock way makes of a large message.

use std::marker::PhantomData;

use bytes::Buf;
use prost::Message;
use tonic::Status;
use tonic::codec::{DecodeBuf, Decoder, EncodeBuf, Encoder};

pub struct Codec<Sent, Received>(PhantomData<(Sent, Received)>);

impl<Sent, Received> Default for Codec<Sent, Received> {
    fn default() -> Self {
        Self(PhantomData)
    }
}

impl<Sent: Message + 'static, Received: Message + Default + 'static> tonic::codec::Codec
    for Codec<Sent, Received>
{
    type Encode = Sent;
    type Decode = Received;
    type Encoder = Self;
    type Decoder = Self;

    fn encoder(&mut self) -> Self {
        Self::default()
    }

    fn decoder(&mut self) -> Self {
        Self::default()
    }
}

impl<Sent: Message, Received> Encoder for Codec<Sent, Received> {
    type Item = Sent;
    type Error = Status;

    /// The stock encoder grows its buffer as it goes, which copies a large message several times over.
    fn encode(&mut self, message: Sent, buffer: &mut EncodeBuf<'_>) -> Result<(), Status> {
        buffer.reserve(message.encoded_len());
        message.encode_raw(buffer);
        Ok(())
    }
}

impl<Sent, Received: Message + Default> Decoder for Codec<Sent, Received> {
    type Item = Received;
    type Error = Status;

    /// Taking the bytes out copies nothing, and they are quicker to step through than the buffer is.
    fn decode(&mut self, buffer: &mut DecodeBuf<'_>) -> Result<Option<Received>, Status> {
        let decoded = Received::decode(buffer.copy_to_bytes(buffer.remaining()));
        decoded
            .map(Some)
            .map_err(|error| Status::internal(error.to_string()))
    }
}
