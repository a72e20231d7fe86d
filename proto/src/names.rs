//! What topics, groups and brokers may be called.

use crate::{Invalid, require};

pub const RETRY_PREFIX: &str = "%RETRY%";
pub const DEAD_LETTER_PREFIX: &str = "%DLQ%";
/// For reading with no group: an unnamed broadcast instance of this one needs no right on it.
pub const CONSOLE_GROUP: &str = "mrmq-console";

const MAX_TOPIC_CHARS: usize = 127;
/// Leaves room for [`RETRY_PREFIX`] in a topic name.
const MAX_GROUP_CHARS: usize = MAX_TOPIC_CHARS - RETRY_PREFIX.len();

/// RocketMQ keeps these for itself, and its clients treat them specially.
const RESERVED_TOPICS: [&str; 7] = [
    "TBW102",
    "SCHEDULE_TOPIC_XXXX",
    "RMQ_SYS_TRANS_HALF_TOPIC",
    "RMQ_SYS_TRANS_OP_HALF_TOPIC",
    "TRANS_CHECK_MAX_TIME_TOPIC",
    "SELF_TEST_TOPIC",
    "OFFSET_MOVED_EVENT",
];
const RESERVED_TOPIC_PREFIXES: [&str; 3] = [RETRY_PREFIX, DEAD_LETTER_PREFIX, "rmq_sys_"];
const RESERVED_GROUPS: [&str; 2] = ["DEFAULT_CONSUMER", "DEFAULT_PRODUCER"];

fn check(what: &str, name: &str, max_chars: usize, punctuation: &str) -> Result<(), Invalid> {
    require!(!name.is_empty(), "the {what} name is empty; give it one");
    require!(
        name.len() <= max_chars,
        "the {what} name is {} bytes long; use at most {max_chars}",
        name.len()
    );
    match name
        .chars()
        .find(|&c| !c.is_ascii_alphanumeric() && !punctuation.contains(c))
    {
        None => Ok(()),
        Some(bad) => Err(Invalid(format!(
            "the {what} name {name:?} contains {bad:?}; use only ASCII letters, digits and {punctuation}"
        ))),
    }
}

/// A topic that users may create and send to.
pub fn check_topic(topic: &str) -> Result<(), Invalid> {
    check("topic", topic, MAX_TOPIC_CHARS, "_-%|")?;
    require!(
        !RESERVED_TOPICS.contains(&topic)
            && !RESERVED_TOPIC_PREFIXES.iter().any(|p| topic.starts_with(p)),
        "the topic name {topic:?} is reserved for the broker's own use; choose another"
    );
    Ok(())
}

/// A topic that users may subscribe to: one of their own, or a group's dead letters.
pub fn check_readable_topic(topic: &str) -> Result<(), Invalid> {
    topic
        .strip_prefix(DEAD_LETTER_PREFIX)
        .map_or_else(|| check_topic(topic), check_group)
}

/// A consumer or producer group.
pub fn check_group(group: &str) -> Result<(), Invalid> {
    check("group", group, MAX_GROUP_CHARS, "_-%|")?;
    require!(
        !RESERVED_GROUPS.contains(&group) && !group.starts_with("CID_RMQ_SYS_"),
        "the group name {group:?} is reserved; choose another"
    );
    Ok(())
}

/// The producer group that stands for every producer of a topic, for SDKs that have no groups.
pub fn producers_of_topic(topic: &str) -> String {
    format!("topic:{topic}")
}

pub fn check_producer_group(group: &str) -> Result<(), Invalid> {
    group
        .strip_prefix("topic:")
        .map_or_else(|| check_group(group), check_topic)
}

/// A broadcast instance. Host names qualify.
pub fn check_instance(instance: &str) -> Result<(), Invalid> {
    check("instance", instance, MAX_TOPIC_CHARS, "_-.:")
}

pub fn check_member(member_id: &str) -> Result<(), Invalid> {
    check("member", member_id, MAX_TOPIC_CHARS, "_-.:@#")
}

/// A broker group or a cluster.
pub fn check_broker(name: &str) -> Result<(), Invalid> {
    check("broker", name, MAX_TOPIC_CHARS, "_-.")
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn lengths_stop_at_the_limit() {
        assert!(check_topic(&"t".repeat(127)).is_ok());
        assert!(
            check_topic(&"t".repeat(128))
                .unwrap_err()
                .0
                .contains("at most 127")
        );
        assert!(check_group(&"g".repeat(120)).is_ok());
        assert!(
            check_group(&"g".repeat(121))
                .unwrap_err()
                .0
                .contains("at most 120")
        );
        assert!(check_topic("").unwrap_err().0.contains("empty"));
    }

    #[test]
    fn a_bad_character_is_named_and_escaped() {
        assert!(check_topic("Order_events-2%|").is_ok());
        assert!(check_topic("../x").unwrap_err().0.contains("'.'"));
        assert!(check_topic("a\x1b[2J").unwrap_err().0.contains(r"'\u{1b}'"));
    }

    #[test]
    fn dead_letters_can_be_read_but_not_sent_to() {
        assert!(check_readable_topic("%DLQ%billing").is_ok());
        assert!(check_topic("%DLQ%billing").is_err());
        assert!(check_readable_topic("%RETRY%billing").is_err());
    }
}
