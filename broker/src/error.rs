use mrmq_proto::Invalid;
use mrmq_proto::v1::TopicLayout;
use mrmq_transport::access::Denied;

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
    Layout { reason: String, held: Box<TopicLayout> },
    /// Nothing was done, and the same request may succeed shortly.
    #[error("{0}")]
    TryAgain(String),
    #[error("{0}{hint}", hint = hint_for(.0))]
    Store(#[from] mrmq_store::Error),
    #[error(transparent)]
    Io(#[from] std::io::Error),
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
        Self::NotFound(format!("there is no group {group:?}; `mrmq group list` shows those that exist"))
    }

    pub(crate) fn not_subscribed(group: &str, topic: &str) -> Self {
        Self::NotFound(format!(
            "{group} has never subscribed to {topic:?}; `mrmq group describe` shows its topics"
        ))
    }

    pub(crate) fn no_topic(topic: &str) -> Self {
        Self::NotFound(format!("there is no topic {topic:?}; create it with `mrmq topic create`"))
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
