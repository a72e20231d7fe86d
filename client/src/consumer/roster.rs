//! What a consumer wants to read, and what each broker has said to that.

use std::collections::BTreeMap;

use mrmq_proto::v1::{self, start_position::Position};

use crate::{Error, ErrorKind, Result};

#[derive(Clone)]
pub(super) struct Wanted {
    pub subscription: v1::Subscription,
    /// Tells this request from an earlier one for the same topic.
    pub serial: u64,
}

#[derive(Default)]
pub(super) struct Standing {
    /// By topic: the serial of the request, and the answer.
    pub answers: BTreeMap<String, (u64, Result<()>)>,
    /// Why there is no session, if the last one failed.
    pub failure: Option<Error>,
    pub has_left: bool,
}

#[derive(Clone, Copy, Default, PartialEq)]
pub(super) enum Stage {
    #[default]
    Running,
    /// Handlers are finishing, and the queues go to other members.
    Draining,
    Leaving,
}

#[derive(Default)]
pub(super) struct Roster {
    pub wanted: BTreeMap<String, Wanted>,
    /// By broker.
    pub standings: BTreeMap<String, Standing>,
    pub stage: Stage,
    last_serial: u64,
}

impl Roster {
    /// Returns what was wanted of the topic before.
    pub(super) fn want(&mut self, subscription: v1::Subscription) -> Option<Wanted> {
        self.last_serial += 1;
        self.wanted.insert(subscription.topic.clone(), Wanted { subscription, serial: self.last_serial })
    }

    pub(super) fn note_answer(&mut self, broker: &str, serial: u64, answer: v1::Subscribed) {
        let outcome = answer.refusal.map_or(Ok(()), |refusal| Err(Error::from_refusal(broker, refusal)));
        if let Some(wanted) = self.wanted.get_mut(&answer.topic).filter(|_| outcome.is_ok()) {
            // A broker that is reached later must start where the group did, not at its own end.
            wanted.subscription.start =
                Some(v1::StartPosition { position: answer.start_time_ms.map(Position::TimeMs) });
        }
        self.standings.entry(broker.into()).or_default().answers.insert(answer.topic, (serial, outcome));
    }

    /// Each broker's word on some topics: `None` while it has yet to give it.
    pub(super) fn verdicts<'a>(
        &'a self,
        brokers: &'a [String],
        topics: &'a [String],
    ) -> impl Iterator<Item = Option<Result<()>>> {
        brokers.iter().map(move |broker| {
            let standing = self.standings.get(broker)?;
            if let Some(failure) = &standing.failure {
                return Some(Err(failure.clone()));
            }
            let answers = topics
                .iter()
                .filter_map(|topic| Some((topic, self.wanted.get(topic)?.serial)))
                .map(|(topic, serial)| {
                    standing
                        .answers
                        .get(topic)
                        .filter(|(answered, _)| *answered == serial)
                        .map(|(_, outcome)| outcome.clone())
                });
            answers.collect::<Option<Result<()>>>()
        })
    }

    /// Whether some topics are subscribed, once that is clear: any refusal fails them, and otherwise every
    /// broker that is up must have answered.
    pub(super) fn outcome(&self, brokers: &[String], topics: &[String]) -> Option<Result<()>> {
        let verdicts: Vec<_> = self.verdicts(brokers, topics).collect();
        let refusal = verdicts
            .iter()
            .flatten()
            .find(|verdict| verdict.as_ref().is_err_and(|error| error.kind() != ErrorKind::Unavailable));
        let is_settled = verdicts.iter().all(Option::is_some) && verdicts.iter().flatten().any(Result::is_ok);
        refusal.cloned().or(is_settled.then_some(Ok(())))
    }
}
