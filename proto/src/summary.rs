//! Adding up a group's figures over its instances and its brokers.

use crate::v1::GroupSummary;

impl GroupSummary {
    /// Adds another part of the same group.
    pub fn add(&mut self, part: Self) {
        let merge = |all: &mut Vec<String>, more: Vec<String>| {
            all.extend(more);
            all.sort();
            all.dedup();
        };
        merge(&mut self.topics, part.topics);
        merge(&mut self.member_ids, part.member_ids);
        self.group = part.group;
        self.paused |= part.paused;
        self.lag += part.lag;
        self.retrying += part.retrying;
        self.dead += part.dead;
    }
}
