//! Protobuf on gRPC, without the copies that the stock way makes of a large message.

use std::marker::PhantomData;
use std::pin::Pin;
use std::task::{Context, Poll, ready};

use bytes::{Buf, Bytes};
use http_body::Frame;
use prost::Message;
use tonic::Status;
use tonic::body::Body;
use tonic::codec::{DecodeBuf, Decoder, EncodeBuf, Encoder};

/// What gRPC puts before each message: a flag and a length.
const PREFIX_BYTES: usize = 5;
/// Copying less than this costs less than handing it over in two parts.
const LARGE_CHUNK_BYTES: usize = 16 << 10;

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
        decoded.map(Some).map_err(|error| Status::internal(error.to_string()))
    }
}

/// An incoming body that hands over the start of each large chunk by itself. On seeing a message's prefix, tonic makes
/// room for all of it, and copies again whatever it has buffered by then.
pub(crate) struct PrefixFirst {
    body: Body,
    rest: Option<Bytes>,
}

impl PrefixFirst {
    pub(crate) fn wrap(body: Body) -> Body {
        Body::new(Self { body, rest: None })
    }
}

impl http_body::Body for PrefixFirst {
    type Data = Bytes;
    type Error = Status;

    fn poll_frame(
        mut self: Pin<&mut Self>,
        context: &mut Context<'_>,
    ) -> Poll<Option<Result<Frame<Bytes>, Status>>> {
        if let Some(rest) = self.rest.take() {
            return Poll::Ready(Some(Ok(Frame::data(rest))));
        }
        let mut next = ready!(Pin::new(&mut self.body).poll_frame(context));
        let chunk = next.iter_mut().flatten().find_map(Frame::data_mut);
        self.rest =
            chunk.filter(|chunk| chunk.len() >= LARGE_CHUNK_BYTES).map(|chunk| chunk.split_off(PREFIX_BYTES));
        Poll::Ready(next)
    }

    fn is_end_stream(&self) -> bool {
        self.rest.is_none() && self.body.is_end_stream()
    }
}
