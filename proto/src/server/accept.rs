//! Taking connections in. One port serves both TLS and plaintext, told apart by the first byte.

use std::io::{self, IoSlice};
use std::path::PathBuf;
use std::pin::Pin;
use std::sync::Arc;
use std::task::{Context, Poll};
use std::time::Duration;

use futures_util::stream::{self, Stream, StreamExt};
use tokio::io::{AsyncRead, AsyncReadExt, AsyncWrite, ReadBuf};
use tokio::net::{TcpListener, TcpStream};
use tokio_rustls::TlsAcceptor;
use tokio_rustls::rustls::pki_types::pem::PemObject;
use tokio_rustls::rustls::pki_types::{CertificateDer, PrivateKeyDer, PrivatePkcs8KeyDer};
use tokio_rustls::rustls::{ServerConfig, crypto};
use tonic::transport::server::{Connected, TcpConnectInfo};

use crate::{Invalid, require};

/// How long a client has to finish its TLS handshake and to begin HTTP/2.
const GREETING_TIMEOUT: Duration = Duration::from_secs(5);
const MAX_GREETINGS: usize = 4096;
const TLS_HANDSHAKE_BYTE: u8 = 0x16;
const HTTP2_PREFACE: &[u8] = b"PRI * HTTP/2.0\r\n\r\nSM\r\n\r\n";

/// A certificate chain and its key, as PEM files.
#[derive(Clone, Debug, Default)]
pub struct TlsFiles {
    pub certificate: Option<PathBuf>,
    pub key: Option<PathBuf>,
}

/// What a server presents to the clients that ask for TLS.
#[derive(Clone)]
pub struct Tls(TlsAcceptor);

impl TlsFiles {
    /// With no files, it makes a self-signed certificate for loopback and for `host`.
    pub fn load(&self, host: &str) -> Result<Tls, Invalid> {
        let unreadable = |path: &PathBuf, error: &dyn std::fmt::Display| {
            Invalid(format!("cannot read {} as PEM: {error}", path.display()))
        };
        let (chain, key) = match (&self.certificate, &self.key) {
            (Some(certificate), Some(key)) => {
                let chain = CertificateDer::pem_file_iter(certificate)
                    .and_then(Iterator::collect::<Result<Vec<_>, _>>);
                let chain = chain.map_err(|error| unreadable(certificate, &error))?;
                require!(!chain.is_empty(), "{} has no certificate in it", certificate.display());
                (chain, PrivateKeyDer::from_pem_file(key).map_err(|error| unreadable(key, &error))?)
            }
            (None, None) => self_signed(host)
                .map_err(|error| Invalid(format!("cannot make a certificate for {host}: {error}")))?,
            _ => {
                return Err(Invalid(
                    "a TLS certificate and its key go together; give both, or neither".into(),
                ));
            }
        };
        #[allow(deprecated, reason = "it lacks post-quantum key exchange, but builds with only a C compiler")]
        let provider = Arc::new(crypto::ring::default_provider());
        let builder = ServerConfig::builder_with_provider(provider).with_safe_default_protocol_versions();
        let config = builder.and_then(|builder| builder.with_no_client_auth().with_single_cert(chain, key));
        let mut config = config
            .map_err(|error| Invalid(format!("the TLS certificate cannot be used with that key: {error}")))?;
        config.alpn_protocols = vec![b"h2".into()];
        Ok(Tls(Arc::new(config).into()))
    }
}

fn self_signed(host: &str) -> Result<(Vec<CertificateDer<'static>>, PrivateKeyDer<'static>), rcgen::Error> {
    let names = ["localhost", "127.0.0.1", "::1", host.trim_matches(['[', ']'])].map(String::from);
    let (mut params, key) = (rcgen::CertificateParams::new(names)?, rcgen::KeyPair::generate()?);
    // A client that is told to trust several of these finds each by its subject.
    params
        .distinguished_name
        .push(rcgen::DnType::CommonName, format!("mrmq {}", uuid::Uuid::new_v4().simple()));
    Ok((vec![params.self_signed(&key)?.into()], PrivatePkcs8KeyDer::from(key.serialize_der()).into()))
}

trait Transport: AsyncRead + AsyncWrite + Send + Unpin {}

impl<T: AsyncRead + AsyncWrite + Send + Unpin> Transport for T {}

/// A connection on which HTTP/2 has begun.
pub(super) struct Greeted {
    /// What was read to find that out, and is still to be passed on.
    preface: &'static [u8],
    transport: Box<dyn Transport>,
    info: TcpConnectInfo,
}

/// The connections that greet in time. From then on, pings find those that fall silent.
pub(super) fn greeted(listener: TcpListener, tls: Tls) -> impl Stream<Item = io::Result<Greeted>> {
    let accepted = stream::unfold(listener, async |listener| {
        loop {
            match listener.accept().await {
                Ok((socket, _)) => return Some((socket, listener)),
                // Most likely out of descriptors, which only time can cure.
                Err(_) => tokio::time::sleep(Duration::from_millis(50)).await,
            }
        }
    });
    let greetings =
        accepted.map(move |socket| tokio::time::timeout(GREETING_TIMEOUT, greet(socket, tls.clone())));
    greetings
        .buffer_unordered(MAX_GREETINGS)
        .filter_map(|greeting| std::future::ready(greeting.ok().filter(Result::is_ok)))
}

async fn greet(socket: TcpStream, Tls(acceptor): Tls) -> io::Result<Greeted> {
    socket.set_nodelay(true)?;
    let (info, mut first, mut preface) = (socket.connect_info(), [0], [0; HTTP2_PREFACE.len()]);
    socket.peek(&mut first).await?;
    let mut transport: Box<dyn Transport> = if first == [TLS_HANDSHAKE_BYTE] {
        Box::new(acceptor.accept(socket).await?)
    } else {
        Box::new(socket)
    };
    transport.read_exact(&mut preface).await?;
    if preface == HTTP2_PREFACE {
        Ok(Greeted { preface: HTTP2_PREFACE, transport, info })
    } else {
        Err(io::ErrorKind::InvalidData.into())
    }
}

impl Connected for Greeted {
    type ConnectInfo = TcpConnectInfo;

    fn connect_info(&self) -> TcpConnectInfo {
        self.info.clone()
    }
}

impl AsyncRead for Greeted {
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

impl AsyncWrite for Greeted {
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
