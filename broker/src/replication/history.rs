//! Comparing two logs. Both sides come to the same conclusion from the same two summaries.

use std::cmp::Ordering;

use mrmq_proto::v1::{LogSummary, Role};
use mrmq_store::{Position, first_unit};

/// What one log must do to agree with another.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Plan {
    /// It is a prefix of the other, or equal to it.
    Copy,
    /// It has forked from the other here, and its side gives way.
    SetAside(Position),
    /// It must start afresh, and loses nothing by that: it is of another store and has no messages, or the other
    /// has trimmed all that it has.
    Adopt,
    /// It is the other that must change.
    Keep,
    /// They are of different stores, and both have messages.
    Refuse,
}

pub(super) trait History {
    fn id(&self) -> u32;
    fn term(&self) -> u64;
    fn is_master(&self) -> bool;
    fn address(&self) -> &str;
    fn plan(&self, other: &Self) -> Plan;
}

impl History for LogSummary {
    fn id(&self) -> u32 {
        self.broker.as_ref().map_or(0, |broker| broker.id)
    }

    fn term(&self) -> u64 {
        self.epochs.last().map_or(0, |epoch| epoch.term)
    }

    fn is_master(&self) -> bool {
        self.broker
            .as_ref()
            .is_some_and(|broker| broker.role() == Role::Master)
    }

    fn address(&self) -> &str {
        self.broker.as_ref().map_or("", |broker| &broker.address)
    }

    fn plan(&self, other: &Self) -> Plan {
        if self.store_id != other.store_id {
            return match (self.has_messages, other.has_messages) {
                (true, true) => Plan::Refuse,
                (false, true) => Plan::Adopt,
                (false, false) if other.is_master() && !self.is_master() => Plan::Adopt,
                (false, false) if self.epochs.is_empty() && !other.epochs.is_empty() => Plan::Adopt,
                _ => Plan::Keep,
            };
        }
        if other.headless {
            return Plan::Keep;
        }
        let (is_empty, fork) = (
            self.end == first_unit(Position(self.start)).0,
            fork(self, other),
        );
        match (fork == self.end, fork == other.end) {
            _ if is_empty && self.start == other.start => Plan::Copy,
            (true, _) if self.end > other.start => Plan::Copy,
            (true, _) => Plan::Adopt,
            _ if is_empty || self.headless => Plan::Adopt,
            (false, false) if prevails(other, self, fork) => Plan::SetAside(Position(fork)),
            _ => Plan::Keep,
        }
    }
}

/// Where two logs of one store stop agreeing.
fn fork(a: &LogSummary, b: &LogSummary) -> u64 {
    let end_of = |log: &LogSummary, index: usize| {
        log.epochs.get(index + 1).map_or(log.end, |next| next.start)
    };
    let in_b: std::collections::HashMap<_, _> = b
        .epochs
        .iter()
        .enumerate()
        .map(|(index, epoch)| (epoch.id, index))
        .collect();
    let common = a
        .epochs
        .iter()
        .enumerate()
        .rev()
        .find_map(|(in_a, epoch)| Some((in_a, *in_b.get(&epoch.id)?)));
    common.map_or(first_unit(Position(0)).0, |(in_a, in_b)| {
        end_of(a, in_a).min(end_of(b, in_b))
    })
}

/// Whether `a`'s side of a fork stands against `b`'s.
fn prevails(a: &LogSummary, b: &LogSummary, fork: u64) -> bool {
    // A master that has needed this slave since before the fork has acknowledged nothing on its own side of it,
    // and may have on the slave's.
    let owes = |master: &LogSummary, slave: &LogSummary| {
        master.confirming_slave == Some(slave.id())
            && master.confirming_since <= fork
            && !slave.partial
    };
    match (
        a.term().cmp(&b.term()),
        a.master_id == a.id(),
        b.master_id == b.id(),
    ) {
        (Ordering::Equal, true, false) => !owes(a, b),
        (Ordering::Equal, false, true) => owes(b, a),
        // Two were promoted at once.
        (Ordering::Equal, true, true) => a.id() < b.id(),
        (order, ..) => order == Ordering::Greater,
    }
}

#[cfg(test)]
mod tests {
    use mrmq_proto::v1::{BrokerInfo, Epoch};

    use super::*;

    /// Epochs are (id, term, start).
    fn log(id: u32, epochs: &[(u64, u64, u64)], end: u64) -> LogSummary {
        let epochs = epochs
            .iter()
            .map(|&(id, term, start)| Epoch { id, term, start })
            .collect();
        let broker = Some(BrokerInfo {
            id,
            role: Role::Slave.into(),
            ..Default::default()
        });
        LogSummary {
            broker,
            store_id: "s".into(),
            epochs,
            end,
            has_messages: true,
            ..Default::default()
        }
    }

    fn plans(a: &LogSummary, b: &LogSummary) -> (Plan, Plan) {
        (a.plan(b), b.plan(a))
    }

    #[test]
    fn a_prefix_copies() {
        let master = log(0, &[(1, 0, 48), (2, 0, 500)], 900);
        assert_eq!(
            plans(&log(1, &[(1, 0, 48)], 500), &master),
            (Plan::Copy, Plan::Keep)
        );
        assert_eq!(plans(&log(1, &[], 48), &master), (Plan::Copy, Plan::Keep));
    }

    #[test]
    fn a_log_that_the_other_has_trimmed_past_starts_afresh() {
        let master = LogSummary {
            start: 1000,
            ..log(0, &[(1, 0, 48)], 9000)
        };
        assert_eq!(
            plans(&log(1, &[(1, 0, 48)], 900), &master),
            (Plan::Adopt, Plan::Keep)
        );
        assert_eq!(
            plans(&log(1, &[(1, 0, 48)], 1048), &master),
            (Plan::Copy, Plan::Keep)
        );
        let headless = |epochs, end| LogSummary {
            start: 1000,
            headless: true,
            ..log(1, epochs, end)
        };
        assert_eq!(
            plans(&headless(&[], 1048), &master),
            (Plan::Copy, Plan::Keep)
        );
        assert_eq!(
            plans(&headless(&[(1, 0, 48)], 2000), &master),
            (Plan::Copy, Plan::Keep)
        );
        assert_eq!(
            plans(&headless(&[], 2000), &master),
            (Plan::Adopt, Plan::Keep)
        );
    }

    #[test]
    fn the_higher_term_wins_a_fork_even_if_it_is_shorter() {
        let promoted = LogSummary {
            master_id: 1,
            ..log(1, &[(1, 0, 48), (2, 1, 500)], 600)
        };
        assert_eq!(
            plans(&log(0, &[(1, 0, 48)], 9000), &promoted),
            (Plan::SetAside(Position(500)), Plan::Keep)
        );
    }

    #[test]
    fn a_master_that_lost_its_tail_gives_way_only_if_it_has_acknowledged_nothing_since() {
        let (master, slave) = (
            log(0, &[(1, 0, 48), (2, 0, 500)], 600),
            log(1, &[(1, 0, 48)], 900),
        );
        let at_fork = Plan::SetAside(Position(500));
        assert_eq!(plans(&master, &slave), (Plan::Keep, at_fork));
        let sync = |confirming_since| LogSummary {
            confirming_slave: Some(1),
            confirming_since,
            ..master.clone()
        };
        assert_eq!(plans(&sync(100), &slave), (at_fork, Plan::Keep));
        assert_eq!(plans(&sync(550), &slave), (Plan::Keep, at_fork));
    }

    #[test]
    fn only_a_store_without_messages_takes_another_id() {
        let (filled, other) = (
            log(0, &[(1, 0, 48)], 900),
            LogSummary {
                store_id: "t".into(),
                ..log(1, &[(7, 0, 48)], 900)
            },
        );
        assert_eq!(plans(&filled, &other), (Plan::Refuse, Plan::Refuse));
        assert_eq!(
            plans(
                &filled,
                &LogSummary {
                    has_messages: false,
                    ..other
                }
            ),
            (Plan::Keep, Plan::Adopt)
        );
    }
}
