//! Taking connections in. One port serves both TLS and plaintext, told apart by the first byte.

use std::io::{self, IoSlice};
use std::net::SocketAddr;
use std::pin::Pin;
use std::sync::Arc;
use std::task::{Context, Poll};
use std::time::Duration;

use futures_util::stream::{self, Stream, StreamExt};
use tokio::io::{AsyncRead, AsyncReadExt, AsyncWrite, ReadBuf};
use tokio::net::{TcpListener, TcpStream};
use tokio_rustls::TlsAcceptor;
use tonic::transport::server::Connected;

use super::tls::Tls;

/// How long a client has to finish its TLS handshake and to begin HTTP/2.
const HANDSHAKE_TIMEOUT: Duration = Duration::from_secs(5);
const MAX_CONCURRENT_HANDSHAKES: usize = 4096;
const TLS_HANDSHAKE_BYTE: u8 = 0x16;
const HTTP2_PREFACE: &[u8] = b"PRI * HTTP/2.0\r\n\r\nSM\r\n\r\n";

/// The other end of a connection. Each request on it has this among its extensions.
#[derive(Clone, Copy)]
pub struct Peer {
    pub address: SocketAddr,
    pub is_tls: bool,
}

impl Peer {
    pub fn address_of<T>(request: &tonic::Request<T>) -> String {
        request
            .extensions()
            .get::<Self>()
            .map(|peer| peer.address.to_string())
            .unwrap_or_default()
    }
}

pub(super) trait Transport: AsyncRead + AsyncWrite + Send + Unpin {}

impl<T: AsyncRead + AsyncWrite + Send + Unpin> Transport for T {}

/// A connection on which HTTP/2 has begun.
pub(super) struct Http2Stream {
    /// The part of HTTP/2's preface that the handshake has consumed and the gRPC server has yet to read.
    preface: &'static [u8],
    transport: Box<dyn Transport>,
    peer: Peer,
}

pub(super) fn accepted(listener: TcpListener) -> impl Stream<Item = TcpStream> {
    stream::unfold(listener, async |listener| {
        loop {
            match listener.accept().await {
                Ok((socket, _)) => return Some((socket, listener)),
                // Most likely out of descriptors, which only time can cure.
                Err(_) => tokio::time::sleep(Duration::from_millis(50)).await,
            }
        }
    })
}

/// The connections that begin HTTP/2 in time. The others are closed. From then on, pings find the connections
/// that fall silent.
pub(super) fn handshaken(
    listener: TcpListener,
    tls: Tls,
) -> impl Stream<Item = io::Result<Http2Stream>> {
    let handshakes = accepted(listener)
        .map(move |socket| tokio::time::timeout(HANDSHAKE_TIMEOUT, handshake(socket, tls.clone())));
    handshakes
        .buffer_unordered(MAX_CONCURRENT_HANDSHAKES)
        .filter_map(|outcome| std::future::ready(outcome.ok().filter(Result::is_ok)))
}

/// Does a TLS handshake if the client's first byte begins one, and otherwise leaves the socket in plaintext.
pub(super) async fn unwrap_tls(
    socket: TcpStream,
    tls: &Tls,
) -> io::Result<(Box<dyn Transport>, Peer)> {
    socket.set_nodelay(true)?;
    let mut first = [0];
    socket.peek(&mut first).await?;
    let peer = Peer {
        address: socket.peer_addr()?,
        is_tls: first == [TLS_HANDSHAKE_BYTE],
    };
    if peer.is_tls {
        return Ok((
            Box::new(TlsAcceptor::from(Arc::clone(&tls.0)).accept(socket).await?),
            peer,
        ));
    }
    Ok((Box::new(socket), peer))
}

async fn handshake(socket: TcpStream, tls: Tls) -> io::Result<Http2Stream> {
    let (mut transport, peer) = unwrap_tls(socket, &tls).await?;
    let mut preface = [0; HTTP2_PREFACE.len()];
    transport.read_exact(&mut preface).await?;
    if preface == HTTP2_PREFACE {
        Ok(Http2Stream {
            preface: HTTP2_PREFACE,
            transport,
            peer,
        })
    } else {
        Err(io::ErrorKind::InvalidData.into())
    }
}

impl Connected for Http2Stream {
    type ConnectInfo = Peer;

    fn connect_info(&self) -> Peer {
        self.peer
    }
}

impl AsyncRead for Http2Stream {
    fn poll_read(
        mut self: Pin<&mut Self>,
        context: &mut Context<'_>,
        buffer: &mut ReadBuf<'_>,
    ) -> Poll<io::Result<()>> {
        if self.preface.is_empty() {
            Pin::new(&mut self.transport).poll_read(context, buffer)
        } else {
            Pin::new(&mut self.preface).poll_read(context, buffer)
        }
    }
}

impl AsyncWrite for Http2Stream {
    fn poll_write(
        mut self: Pin<&mut Self>,
        context: &mut Context<'_>,
        bytes: &[u8],
    ) -> Poll<io::Result<usize>> {
        Pin::new(&mut self.transport).poll_write(context, bytes)
    }

    fn poll_write_vectored(
        mut self: Pin<&mut Self>,
        context: &mut Context<'_>,
        slices: &[IoSlice<'_>],
    ) -> Poll<io::Result<usize>> {
        Pin::new(&mut self.transport).poll_write_vectored(context, slices)
    }

    fn is_write_vectored(&self) -> bool {
        self.transport.is_write_vectored()
    }

    fn poll_flush(mut self: Pin<&mut Self>, context: &mut Context<'_>) -> Poll<io::Result<()>> {
        Pin::new(&mut self.transport).poll_flush(context)
    }

    fn poll_shutdown(mut self: Pin<&mut Self>, context: &mut Context<'_>) -> Poll<io::Result<()>> {
        Pin::new(&mut self.transport).poll_shutdown(context)
    }
}
