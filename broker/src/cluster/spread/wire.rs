//! Entries as they travel between brokers.

use mrmq_proto::v1::catalog_entry::Entry as Wire;
use mrmq_proto::v1::{self, CatalogEntries, Deletion, Stamp};
use mrmq_proto::{Invalid, names};

use crate::error::Result;
use crate::log::WallReading;
use crate::model::event::Subscribed;
use crate::model::policy::check_retry_policy;
use crate::model::state::{Entry, EntryName, GroupName};
use crate::model::subscription::SubscriptionConfig;

/// The times of deletions and starts are sent in terms of this broker's present clock.
pub(crate) fn encode_entries(entries: Vec<Entry>, clock: &WallReading) -> CatalogEntries {
    let entries = entries.into_iter().map(|entry| v1::CatalogEntry {
        entry: Some(encode(entry, clock)),
    });
    CatalogEntries {
        entries: entries.collect(),
        sent_at_ms: clock.now_ms,
    }
}

fn encode(mut entry: Entry, clock: &WallReading) -> Wire {
    let by_present_clock =
        |time_ms: Option<i64>| time_ms.map(|time_ms| clock.by_present_clock(time_ms));
    if let Some(deletion) = entry.last_deletion_mut() {
        deletion.time_ms = by_present_clock(deletion.time_ms);
    }
    match entry {
        Entry::BrokerGroup(group) => Wire::BrokerGroup(group),
        Entry::Topic {
            layout,
            last_deletion,
        } => Wire::Topic(v1::TopicEntry {
            layout: Some(layout),
            last_deletion,
        }),
        Entry::Group {
            name,
            stamp,
            settings,
        } => Wire::Group(v1::GroupEntry {
            name,
            stamp: Some(stamp),
            settings: Some(settings),
        }),
        Entry::Subscription {
            terms,
            group_deletions,
            topic_deletions,
            ..
        } => Wire::Subscription(v1::SubscriptionEntry {
            terms: Some(terms.status()),
            polled: terms.polled,
            start_by_sender_ms: by_present_clock(terms.start_time_ms),
            stamp: Some(terms.stamp),
            group_deletions,
            topic_deletions,
        }),
        Entry::Tombstone { name, stamp } => Wire::Tombstone(v1::Tombstone {
            name: Some(name.into()),
            stamp: Some(stamp),
        }),
    }
}

/// Checks each entry, and puts the times of deletions and starts in terms of this broker's clock.
/// An entry of a kind that this version does not know is left out.
pub(crate) fn decode_entries(entries: CatalogEntries, clock: &WallReading) -> Result<Vec<Entry>> {
    let clocks = Clocks {
        sender_ms: entries.sent_at_ms,
        own: clock,
    };
    let known = entries.entries.into_iter().filter_map(|entry| entry.entry);
    Ok(known
        .map(|entry| decode(entry, clocks))
        .collect::<Result<_, _>>()?)
}

fn decode(entry: Wire, clocks: Clocks) -> Result<Entry, Invalid> {
    let entry = match entry {
        Wire::BrokerGroup(group) => Entry::BrokerGroup(group),
        Wire::Topic(v1::TopicEntry {
            layout,
            last_deletion,
        }) => {
            let layout = layout.unwrap_or_default();
            layout.check()?;
            Entry::Topic {
                layout,
                last_deletion: clocks.correct(last_deletion),
            }
        }
        Wire::Group(v1::GroupEntry {
            name,
            stamp,
            settings,
        }) => {
            let settings = settings.unwrap_or_default();
            if let Some(retry) = &settings.retry {
                check_retry_policy(retry)?;
            }
            Entry::Group {
                name,
                stamp: clocks.correct_stamp(stamp),
                settings,
            }
        }
        Wire::Subscription(v1::SubscriptionEntry {
            terms,
            polled,
            start_by_sender_ms,
            stamp,
            group_deletions,
            topic_deletions,
        }) => {
            let stamp = clocks.correct_stamp(stamp);
            let terms = SubscriptionConfig::parse(Subscribed {
                polled,
                stamp,
                ..terms.unwrap_or_default().into()
            })?
            .stored;
            let start_here_ms = clocks.correct_time(start_by_sender_ms);
            Entry::Subscription {
                terms,
                start_here_ms,
                group_deletions,
                topic_deletions,
            }
        }
        Wire::Tombstone(v1::Tombstone { name, stamp }) => {
            let name = EntryName::from(name.unwrap_or_default());
            mrmq_proto::require!(
                !matches!(name, EntryName::Topic(_)),
                "a tombstone must name a group"
            );
            Entry::Tombstone {
                name,
                stamp: clocks.correct_stamp(stamp),
            }
        }
    };
    check_name(&entry.name())?;
    Ok(entry)
}

fn check_name(name: &EntryName) -> Result<(), Invalid> {
    match name {
        EntryName::BrokerGroup(name) => names::check_broker(name),
        EntryName::Topic(topic) => names::check_topic(topic),
        EntryName::Group(group) => GroupName(group).check_lasting(),
        EntryName::Subscription { group, topic } => {
            GroupName(group).check_lasting()?;
            names::check_readable_topic(topic)
        }
    }
}

/// The wall clocks of the two brokers, when the entries were sent and when they came.
#[derive(Clone, Copy)]
struct Clocks<'a> {
    sender_ms: i64,
    own: &'a WallReading,
}

impl Clocks<'_> {
    /// A deletion or a start whose time is too late would lose what came after it, so every doubt
    /// is settled the other way. The time is moved back if the sender's clock is ahead of this one.
    /// It is not moved forward if that clock seems behind, since the entries may only have been
    /// long on their way.
    fn correct_time(self, time_ms: Option<i64>) -> Option<i64> {
        let ahead_ms = self.sender_ms.saturating_sub(self.own.now_ms).max(0);
        // A time in the sender's own future was read from a clock that has since been set back, and
        // says nothing. Only a start at `last` is rightly ahead, by a millisecond.
        let credible_ms = time_ms.filter(|time_ms| *time_ms <= self.sender_ms.saturating_add(1))?;
        Some(
            self.own
                .by_clock_of_the_time(credible_ms.saturating_sub(ahead_ms)),
        )
    }

    fn correct(self, deletion: Option<Deletion>) -> Option<Deletion> {
        let deletion = deletion?;
        Some(Deletion {
            time_ms: self.correct_time(deletion.time_ms),
            ..deletion
        })
    }

    fn correct_stamp(self, stamp: Option<Stamp>) -> Stamp {
        let stamp = stamp.unwrap_or_default();
        Stamp {
            last_deletion: self.correct(stamp.last_deletion),
            ..stamp
        }
    }
}
