use crate::{Credentials, Error, Result, Trust};

/// How a client proves who it is, and whom it trusts. The default is anonymous, and in plaintext.
///
/// ```no_run
/// use mrmq_client::{Access, Client, Credentials, Trust};
///
/// # #[tokio::main] async fn main() -> mrmq_client::Result<()> {
/// # let secret = String::new();
/// let access = Access::default().credentials(Credentials::new("billing", &secret)?).tls(Trust::File("ca.pem".into()));
/// let mq = Client::with_access("ns1:9876", &access)?;
/// # Ok(()) }
/// ```
#[derive(Clone, Debug, Default)]
pub struct Access {
    pub(crate) credentials: Option<Credentials>,
    pub(crate) tls: Option<Trust>,
}

impl Access {
    /// Without TLS, anyone on the way can read these, and only a server on the same host takes them.
    pub fn credentials(mut self, credentials: Credentials) -> Self {
        self.credentials = Some(credentials);
        self
    }

    /// Makes every connection use TLS.
    pub fn tls(mut self, trust: Trust) -> Self {
        self.tls = Some(trust);
        self
    }

    /// From `MRMQ_ACCESS_KEY` and `MRMQ_SECRET_KEY`, and `MRMQ_TLS_CA`: a PEM file, or `system`.
    pub fn from_env() -> Result<Self> {
        let read = |name| {
            let value = std::env::var_os(name)?.to_string_lossy().trim().to_owned();
            Some(value).filter(|value| !value.is_empty())
        };
        let credentials = match (read("MRMQ_ACCESS_KEY"), read("MRMQ_SECRET_KEY")) {
            (Some(key), Some(secret)) => Some(Credentials::new(&key, &secret)?),
            (None, None) => None,
            _ => {
                return Err(Error::invalid(
                    "MRMQ_ACCESS_KEY and MRMQ_SECRET_KEY go together; set both, or neither",
                ));
            }
        };
        Ok(Self { credentials, tls: read("MRMQ_TLS_CA").as_deref().map(Trust::from) })
    }
}
