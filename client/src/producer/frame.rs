//! A `SendFrame` that is written straight from its callers' bodies, so that each is copied only once.

use bytes::{Buf, BufMut, Bytes};
use mrmq_proto::EncodedMessage;
use mrmq_proto::codec::Codec;
use mrmq_proto::transport::Connection;
use mrmq_proto::v1::{SendFrame, SendReply, SendRequest};
use prost::encoding::{DecodeContext, WireType, encode_key, encode_varint, encoded_len_varint};
use prost::{DecodeError, Message};
use tonic::codegen::http::uri::PathAndQuery;
use tonic::{Status, Streaming};

// The field numbers in messaging.proto.
const SENDS: u32 = 3;
const MESSAGES: u32 = 2;

#[derive(Debug)]
pub(super) struct Request {
    /// With no messages.
    pub fields: SendRequest,
    pub messages: Vec<EncodedMessage>,
}

#[derive(Debug)]
pub(super) struct Frame {
    /// With no sends.
    fields: SendFrame,
    /// Each with its encoded length.
    requests: Vec<(Request, usize)>,
}

fn field_len(len: usize) -> usize {
    1 + encoded_len_varint(len as u64) + len
}

fn begin_field(number: u32, len: usize, buffer: &mut impl BufMut) {
    encode_key(number, WireType::LengthDelimited, buffer);
    encode_varint(len as u64, buffer);
}

impl Frame {
    pub(super) fn new(producer_id: Bytes, sequence: u64, requests: Vec<Request>) -> Self {
        let measure = |request: Request| {
            let messages = request.messages.iter().map(|message| field_len(message.encoded_len()));
            let len = request.fields.encoded_len() + messages.sum::<usize>();
            (request, len)
        };
        let fields = SendFrame { producer_id, sequence, sends: Vec::new() };
        Self { fields, requests: requests.into_iter().map(measure).collect() }
    }
}

impl Message for Frame {
    fn encode_raw(&self, buffer: &mut impl BufMut) {
        self.fields.encode_raw(buffer);
        for (Request { fields, messages }, len) in &self.requests {
            begin_field(SENDS, *len, buffer);
            fields.encode_raw(buffer);
            for message in messages {
                begin_field(MESSAGES, message.encoded_len(), buffer);
                message.parts().into_iter().for_each(|part| buffer.put_slice(part));
            }
        }
    }

    fn encoded_len(&self) -> usize {
        self.fields.encoded_len() + self.requests.iter().map(|(_, len)| field_len(*len)).sum::<usize>()
    }

    fn merge_field(
        &mut self,
        _: u32,
        _: WireType,
        _: &mut impl Buf,
        _: DecodeContext,
    ) -> Result<(), DecodeError> {
        unreachable!("a frame is only ever sent")
    }

    fn clear(&mut self) {
        self.requests.clear();
    }
}

/// Calls `SendStream`.
pub(super) async fn stream(
    connection: Connection,
    frames: impl futures_util::Stream<Item = Frame> + Send + 'static,
) -> Result<Streaming<SendReply>, Status> {
    let mut client = tonic::client::Grpc::new(connection);
    client.ready().await.map_err(|error| Status::from_error(error.into()))?;
    let path = PathAndQuery::from_static("/mrmq.v1.Messaging/SendStream");
    Ok(client.streaming(tonic::Request::new(frames), path, Codec::default()).await?.into_inner())
}
