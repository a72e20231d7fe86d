//! What a client proves itself with, and whom it trusts.

use std::path::PathBuf;

use base64::Engine;
use mrmq_proto::{Invalid, require};
use tonic::codegen::http::HeaderValue;

/// An access key and its secret.
///
/// ```
/// # use mrmq_transport::Credentials;
/// let credentials = Credentials::new("billing", "a long random secret").unwrap();
/// assert!(!format!("{credentials:?}").contains("secret"));
/// ```
#[derive(Clone, Debug)]
pub struct Credentials(pub(crate) HeaderValue);

impl Credentials {
    /// It is an error if `key` could be no key's name.
    pub fn new(key: &str, secret: &str) -> Result<Self, Invalid> {
        Self::check_key(key)?;
        let encoded = base64::engine::general_purpose::STANDARD.encode(format!("{key}:{secret}"));
        let mut header = HeaderValue::try_from(format!("Basic {encoded}"))
            .map_err(|error| Invalid(error.to_string()))?;
        header.set_sensitive(true);
        Ok(Self(header))
    }

    pub(crate) fn check_key(key: &str) -> Result<(), Invalid> {
        // The error does not quote the key, in case the key and the secret were swapped.
        let is_name = (1..=127).contains(&key.len())
            && key
                .bytes()
                .all(|byte| byte.is_ascii_alphanumeric() || b"_-.".contains(&byte));
        require!(
            is_name,
            "an access key's name must be 1 to 127 ASCII letters, digits, _ - or ."
        );
        Ok(())
    }
}

/// The authorities that may sign a server's certificate.
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Trust {
    /// The authorities that this host trusts.
    System,
    /// Those in a PEM file.
    File(PathBuf),
}

/// "system", or a path.
impl From<&str> for Trust {
    fn from(text: &str) -> Self {
        if text == "system" {
            Self::System
        } else {
            Self::File(text.into())
        }
    }
}
