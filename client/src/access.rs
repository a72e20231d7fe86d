use mrmq_transport::Dialer;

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
    credentials: Option<Credentials>,
    tls: Option<Trust>,
    allows_plaintext_credentials: bool,
}

impl Access {
    /// Without TLS, these are sent only to loopback, since anyone on the way could read them. A call to any other
    /// name server or broker then fails with [`ErrorKind::Denied`](crate::ErrorKind::Denied).
    pub fn credentials(mut self, credentials: Credentials) -> Self {
        self.credentials = Some(credentials);
        self
    }

    /// Makes every connection use TLS.
    pub fn tls(mut self, trust: Trust) -> Self {
        self.tls = Some(trust);
        self
    }

    /// Sends the credentials to other hosts without TLS too, for a network that you trust. The servers need
    /// `allowPlaintextCredentials` to take them.
    ///
    /// ```
    /// use mrmq_client::{Access, Credentials};
    ///
    /// # fn main() -> mrmq_client::Result<()> {
    /// # let secret = String::new();
    /// let access = Access::default().credentials(Credentials::new("billing", &secret)?).allow_plaintext_credentials();
    /// # Ok(()) }
    /// ```
    pub fn allow_plaintext_credentials(mut self) -> Self {
        self.allows_plaintext_credentials = true;
        self
    }

    /// From `MRMQ_ACCESS_KEY` and `MRMQ_SECRET_KEY`; `MRMQ_TLS_CA`, which is a PEM file or `system`; and
    /// `MRMQ_ALLOW_PLAINTEXT_CREDENTIALS`, which is `true` or `false`.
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
        let allowance = read("MRMQ_ALLOW_PLAINTEXT_CREDENTIALS").unwrap_or_default();
        let allows_plaintext_credentials = match &*allowance.to_ascii_lowercase() {
            "true" | "1" | "yes" | "on" => true,
            "false" | "0" | "no" | "off" | "" => false,
            _ => {
                return Err(Error::invalid(
                    "MRMQ_ALLOW_PLAINTEXT_CREDENTIALS must be true or false",
                ));
            }
        };
        let tls = read("MRMQ_TLS_CA").as_deref().map(Trust::from);
        Ok(Self {
            credentials,
            tls,
            allows_plaintext_credentials,
        })
    }

    pub(crate) fn dialer(&self) -> Result<Dialer> {
        let dialer = Dialer::new(self.tls.as_ref())?
            .allowing_plaintext_credentials(self.allows_plaintext_credentials);
        Ok(match self.credentials.clone() {
            Some(credentials) => dialer.signing_with(move || Some(credentials.clone())),
            None => dialer,
        })
    }
}
