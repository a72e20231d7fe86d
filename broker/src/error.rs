use mrmq_proto::Invalid;
use mrmq_proto::v1::{self, TopicLayout};
use mrmq_transport::access::Denied;
use tonic::{Code, Status};

pub(crate) type Result<T, E = Error> = std::result::Result<T, E>;

/// Why the broker did not do something. Each protocol adapter maps these to its own codes.
#[derive(Debug, thiserror::Error)]
pub enum Error {
    #[error(transparent)]
    Invalid(#[from] Invalid),
    #[error(transparent)]
    Denied(#[from] Denied),
    #[error("{0}")]
    NotFound(String),
    /// The request is sound, but not in the present state of things.
    #[error("{0}")]
    Conflict(String),
    #[error("{0}")]
    Limit(String),
    /// The sender's idea of a topic differs from `held`, which has no shards if the topic is not here.
    #[error("{reason}")]
    Layout {
        reason: String,
        held: Box<TopicLayout>,
    },
    /// Nothing was done, and the same request may succeed shortly.
    #[error("{0}")]
    TryAgain(String),
    #[error("{0}{hint}", hint = hint_for(.0))]
    Store(#[from] mrmq_store::Error),
    #[error(transparent)]
    Io(#[from] std::io::Error),
    #[error(
        "a part of the broker has panicked, so the broker stops; start it again, and report the panic that its log \
         shows as a bug"
    )]
    Panicked,
    #[error(
        "the broker did not finish stopping within {0:?}, most likely because its disk hangs; it recovers from its \
         log when it is started again"
    )]
    ShutdownTimeout(std::time::Duration),
}

/// What an operator can do about a store's error, where that takes a command that the store knows nothing of.
fn hint_for(error: &mrmq_store::Error) -> &'static str {
    match error {
        mrmq_store::Error::ReplicaAway => "; bring it back, or run `mrmq cluster promote --alone`",
        _ => "",
    }
}

impl Error {
    pub(crate) fn stopping() -> Self {
        Self::TryAgain("the broker is shutting down".into())
    }

    pub(crate) fn no_group(group: &str) -> Self {
        Self::NotFound(format!(
            "there is no group {group:?}; `mrmq group list` shows those that exist"
        ))
    }

    pub(crate) fn not_subscribed(group: &str, topic: &str) -> Self {
        Self::NotFound(format!(
            "{group} has never subscribed to {topic:?}; `mrmq group describe` shows its topics"
        ))
    }

    pub(crate) fn no_topic(topic: &str) -> Self {
        Self::NotFound(format!(
            "there is no topic {topic:?}; create it with `mrmq topic create`"
        ))
    }

    pub(crate) fn is_damage(&self) -> bool {
        matches!(
            self,
            Self::Store(mrmq_store::Error::Damaged { .. } | mrmq_store::Error::IndexDamaged { .. })
        )
    }

    /// Whether a write that ended with this error may have been stored all the same.
    pub(crate) fn outcome_is_unknown(&self) -> bool {
        matches!(
            self,
            Self::Store(
                mrmq_store::Error::FlushTimeout(_)
                    | mrmq_store::Error::ReplicaTimeout
                    | mrmq_store::Error::Unconfirmed(_)
            )
        )
    }
}

/// The codes of our own gRPC API. A refused send is also stored with its code, so that a resend gets the same answer.
impl From<Error> for Status {
    fn from(error: Error) -> Self {
        use mrmq_store::Error as Store;
        let code = match &error {
            Error::Invalid(_) => Code::InvalidArgument,
            Error::Denied(_) => Code::PermissionDenied,
            Error::NotFound(_) | Error::Store(Store::Trimmed) => Code::NotFound,
            Error::Layout { held, .. } if held.is_deleted() => Code::NotFound,
            Error::Conflict(_) | Error::Layout { .. } => Code::FailedPrecondition,
            Error::Limit(_)
            | Error::Store(Store::Busy | Store::Io { .. } | Store::DiskFull { .. }) => {
                Code::ResourceExhausted
            }
            Error::TryAgain(_) | Error::Store(Store::Stopped(_) | Store::ReplicaAway) => {
                Code::Aborted
            }
            Error::Store(Store::FlushTimeout(_) | Store::ReplicaTimeout) => Code::DeadlineExceeded,
            Error::Store(Store::Unconfirmed(_)) => Code::Unknown,
            damage if damage.is_damage() => Code::DataLoss,
            Error::Store(_) | Error::Io(_) | Error::Panicked | Error::ShutdownTimeout(_) => {
                Code::Internal
            }
        };
        Self::new(code, error.to_string())
    }
}

impl From<Error> for v1::Refusal {
    fn from(error: Error) -> Self {
        Status::from(error).into()
    }
}
