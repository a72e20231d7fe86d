//! Namespaces. As with RocketMQ's classic clients, the topic or group `name` of a namespace is the
//! ordinary one that is called `namespace%name`. Only this adapter knows of namespaces: the rest of
//! the broker sees full names.
//!
//! RocketMQ ignores namespaces on this protocol, so a client may have been using the plain names
//! all along. Such a client is refused rather than moved to an empty topic or a new group behind
//! its owner's back.

use std::borrow::Cow;
use std::fmt::Display;
use std::time::{Duration, Instant};

use mrmq_proto::apache::{Code, Resource, Status};
use mrmq_proto::names::{self, DEAD_LETTER_PREFIX, RETRY_PREFIX};
use mrmq_transport::access::Principal;
use parking_lot::Mutex;
use tonic::metadata::MetadataMap;

use super::status::{Outcome, refusal};
use super::{Adapter, Caller};

const NAMESPACE_HEADER: &str = "x-mq-namespace";
const SEPARATOR: char = '%';
const WAY_TO_IGNORE: &str =
    "set ignoreNamespaces=true on every broker, so that all namespaces share the plain names";
const REFUSAL_LOG_INTERVAL: Duration = Duration::from_secs(10);

/// How the names in one call are read.
pub(super) enum Scope {
    IgnoresNamespaces,
    /// With the namespace in the call's header, for resources that name none: Node's SDK leaves it
    /// out of some.
    KeepsNamespaces(String),
}

impl Scope {
    pub(super) fn of(headers: &MetadataMap, ignore_namespaces: bool) -> Self {
        if ignore_namespaces {
            return Self::IgnoresNamespaces;
        }
        // A header that is not text must end in a refused name, and not pass for no namespace.
        let header = headers
            .get(NAMESPACE_HEADER)
            .map(|value| String::from_utf8_lossy(value.as_encoded_bytes()));
        Self::KeepsNamespaces(header.unwrap_or_default().into_owned())
    }

    pub(super) fn resolve<'a>(&'a self, resource: Option<&'a Resource>) -> Name<'a> {
        let Some(resource) = resource else {
            return Name::new("", "");
        };
        let namespace = match self {
            Self::IgnoresNamespaces => "",
            Self::KeepsNamespaces(of_call) if resource.resource_namespace.is_empty() => of_call,
            Self::KeepsNamespaces(_) => &resource.resource_namespace,
        };
        Name::new(namespace, &resource.name)
    }
}

/// A topic or a group, as the client and as the broker call it. It has not been checked.
pub(super) struct Name<'a> {
    namespace: &'a str,
    given: &'a str,
    full: Cow<'a, str>,
}

impl<'a> Name<'a> {
    /// The namespace goes after `%DLQ%` or `%RETRY%`, and is not added to a name that already has
    /// it.
    fn new(namespace: &'a str, given: &'a str) -> Self {
        let prefix = [DEAD_LETTER_PREFIX, RETRY_PREFIX]
            .into_iter()
            .find(|prefix| given.starts_with(prefix));
        let (prefix, rest) = given.split_at(prefix.map_or(0, str::len));
        let full = if namespace.is_empty()
            || rest.is_empty()
            || strip_namespace(namespace, rest).is_some()
        {
            Cow::Borrowed(given)
        } else {
            Cow::Owned(format!("{prefix}{namespace}{SEPARATOR}{rest}"))
        };
        Self {
            namespace,
            given,
            full,
        }
    }

    /// The name that the broker stores, and that rights are checked on.
    pub(super) fn full(&self) -> &str {
        &self.full
    }

    /// For a call that is passed on, so that the next broker has no namespace to apply.
    pub(super) fn to_resolved_resource(&self) -> Resource {
        Resource {
            name: self.full().into(),
            resource_namespace: String::new(),
        }
    }

    /// What the client that gave this name calls the topic whose full name is `other`.
    pub(super) fn shorten<'o>(&self, other: &'o str) -> &'o str {
        if self.namespace.is_empty() {
            return other;
        }
        strip_namespace(self.namespace, other).unwrap_or(other)
    }

    fn is_changed_by_namespace(&self) -> bool {
        self.full != self.given
    }
}

fn strip_namespace<'a>(namespace: &str, name: &'a str) -> Option<&'a str> {
    name.strip_prefix(namespace)?.strip_prefix(SEPARATOR)
}

/// Shows refusals to the operator too, because an SDK may not: Python's exception says only that it
/// has no route.
#[derive(Default)]
pub(super) struct RefusalLog {
    last_line_at: Mutex<Option<Instant>>,
}

impl RefusalLog {
    fn refuse(&self, code: Code, why: impl Display) -> Status {
        let mut last_line_at = self.last_line_at.lock();
        if last_line_at.is_none_or(|at| at.elapsed() >= REFUSAL_LOG_INTERVAL) {
            *last_line_at = Some(Instant::now());
            tracing::warn!("a client is refused: {why}");
        }
        refusal(code, why)
    }
}

impl Adapter {
    /// Refuses a topic of a namespace that does not exist while the plain topic does. This comes
    /// before the check of rights, because the key of a client that has been using the plain topic
    /// has rights only on that.
    pub(super) async fn check_topic_is_not_left_behind(
        &self,
        caller: &Caller,
        topic: &Name<'_>,
    ) -> Outcome<()> {
        if !topic.is_changed_by_namespace() {
            return Ok(());
        }
        let plain = topic.given;
        let full = topic.full();
        let by = &caller.principal;
        // The answer must not depend on a topic that the caller may not see. `topic_exists` sees to that below.
        if !by.may_see(plain) || names::check_readable_topic(plain).is_err() {
            return Ok(());
        }
        if let Err(cause) = names::check_readable_topic(full) {
            let why = format_args!("with the client's namespace, {cause}; or {WAY_TO_IGNORE}");
            return Err(self.namespace_log.refuse(Code::IllegalTopic, why));
        }
        if self.api.topic_exists(by, full).await? || !self.api.topic_exists(by, plain).await? {
            return Ok(());
        }
        let namespace = topic.namespace;
        let command = match full.strip_prefix(DEAD_LETTER_PREFIX) {
            Some(group) => format!("mrmq group create {group}"),
            None => format!("mrmq topic create {full}"),
        };
        let why = format_args!(
            "in the namespace {namespace}, the topic {plain} is {full}, and only the plain {plain} exists; either run \
             `{command}`, after which the client's groups start anew as {namespace}%GROUP and what is unread in \
             {plain} stays there, or {WAY_TO_IGNORE}"
        );
        Err(self.namespace_log.refuse(Code::TopicNotFound, why))
    }

    /// Refuses to start a group of a namespace on a topic that the plain group has a place in. That
    /// is the state of a consumer that has always spelled the namespace out in its topic's name,
    /// and not in its group's.
    pub(super) fn check_group_is_not_left_behind(
        &self,
        by: &Principal,
        group: &Name<'_>,
        topic: &Name<'_>,
    ) -> Outcome<()> {
        if !group.is_changed_by_namespace() {
            return Ok(());
        }
        let plain = group.given;
        let full = group.full();
        let topic = topic.full();
        if self.api.has_subscription(by, full, topic)
            || !self.api.has_subscription(by, plain, topic)
        {
            return Ok(());
        }
        let why = format_args!(
            "in the namespace {}, the group {plain} is {full}, and only the plain {plain} has a place in {topic}; \
             either give {full} one with `mrmq group subscribe {full} --topic {topic} --from first|last|TIME`, or \
             {WAY_TO_IGNORE}",
            group.namespace
        );
        Err(self.namespace_log.refuse(Code::ConsumerGroupNotFound, why))
    }

    /// Tells the operator when a poll is about to create a group of a namespace beside the plain
    /// group.
    pub(super) fn warn_if_group_starts_anew(&self, by: &Principal, group: &Name<'_>) {
        if !group.is_changed_by_namespace()
            || !self.api.is_master()
            || !self.api.config().auto_create_groups
        {
            return;
        }
        let plain = group.given;
        let full = group.full();
        if self.api.has_group(by, plain) && !self.api.has_group(by, full) {
            tracing::warn!(
                "a client with a namespace starts the group {full}, which has neither the settings nor the backlog \
                 of {plain}; if it used to be {plain}, see `mrmq group describe {plain}`"
            );
        }
    }
}
