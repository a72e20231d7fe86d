//! What a server presents to the clients that ask for TLS.

use std::path::Path;
use std::sync::Arc;

use mrmq_proto::{Invalid, require};
use tokio_rustls::rustls::pki_types::pem::PemObject;
use tokio_rustls::rustls::pki_types::{CertificateDer, PrivateKeyDer, PrivatePkcs8KeyDer};
use tokio_rustls::rustls::{ServerConfig, crypto};

type Identity = (Vec<CertificateDer<'static>>, PrivateKeyDer<'static>);

#[derive(Clone)]
pub(super) struct Tls(pub Arc<ServerConfig>);

impl Tls {
    /// With no files, it makes a self-signed certificate for loopback and for `host`.
    pub(super) fn load(
        certificate: Option<&Path>,
        key: Option<&Path>,
        host: &str,
    ) -> Result<Self, Invalid> {
        let (chain, key) = match (certificate, key) {
            (Some(certificate), Some(key)) => read(certificate, key)?,
            (None, None) => self_signed(host).map_err(|error| {
                Invalid(format!("cannot make a certificate for {host}: {error}"))
            })?,
            _ => {
                return Err(Invalid(
                    "a TLS certificate and its key go together; give both, or neither".into(),
                ));
            }
        };
        #[allow(
            deprecated,
            reason = "it lacks post-quantum key exchange, but builds with only a C compiler"
        )]
        let provider = Arc::new(crypto::ring::default_provider());
        let builder =
            ServerConfig::builder_with_provider(provider).with_safe_default_protocol_versions();
        let config =
            builder.and_then(|builder| builder.with_no_client_auth().with_single_cert(chain, key));
        let mut config = config.map_err(|error| {
            Invalid(format!(
                "the TLS certificate cannot be used with that key: {error}"
            ))
        })?;
        config.alpn_protocols = vec![b"h2".into()];
        Ok(Self(config.into()))
    }

    pub(super) fn for_http1(&self) -> Self {
        let mut config = ServerConfig::clone(&self.0);
        config.alpn_protocols = vec![b"http/1.1".into()];
        Self(config.into())
    }
}

fn read(certificate: &Path, key: &Path) -> Result<Identity, Invalid> {
    // The PEM parser's errors are not passed on, because they may quote the private key.
    let read = |path: &Path| {
        std::fs::read(path)
            .map_err(|error| Invalid(format!("cannot read {}: {error}", path.display())))
    };
    let chain = CertificateDer::pem_slice_iter(&read(certificate)?)
        .collect::<Result<Vec<_>, _>>()
        .unwrap_or_default();
    require!(
        !chain.is_empty(),
        "{} has no certificate in it, as PEM",
        certificate.display()
    );
    let secret = PrivateKeyDer::from_pem_slice(&read(key)?);
    Ok((
        chain,
        secret.map_err(|_| {
            Invalid(format!(
                "{} has no unencrypted private key in it, as PEM",
                key.display()
            ))
        })?,
    ))
}

fn self_signed(host: &str) -> Result<Identity, rcgen::Error> {
    let names = [
        "localhost",
        "127.0.0.1",
        "::1",
        host.trim_matches(['[', ']']),
    ]
    .map(String::from);
    let mut params = rcgen::CertificateParams::new(names)?;
    let key = rcgen::KeyPair::generate()?;
    // A client that is told to trust several of these finds each by its subject.
    params.distinguished_name.push(
        rcgen::DnType::CommonName,
        format!("mrmq {}", uuid::Uuid::new_v4().simple()),
    );
    Ok((
        vec![params.self_signed(&key)?.into()],
        PrivatePkcs8KeyDer::from(key.serialize_der()).into(),
    ))
}
