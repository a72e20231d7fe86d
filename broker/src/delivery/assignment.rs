//! Which members read which queue. Every broker computes this alike, over a topic's whole queue list.

/// Where a queue stands among its topic's.
#[derive(Clone, Copy, Debug)]
pub(super) enum Place {
    Listed {
        index: usize,
        queues: usize,
    },
    /// The layout no longer has it, and it is still to be drained.
    Removed {
        queue: usize,
    },
    /// Retries and dead letters, which go to whichever member has room.
    Common,
}

impl Place {
    /// The queue's holders, as indexes into the members in id order.
    pub(super) fn holders(self, members: usize, orderly: bool) -> Vec<usize> {
        match self {
            _ if members == 0 => Vec::new(),
            Self::Common if orderly => vec![0],
            Self::Common => (0..members).collect(),
            Self::Removed { queue } => vec![queue % members],
            Self::Listed { index, queues } if members > queues && !orderly => {
                (index..members).step_by(queues).collect()
            }
            Self::Listed { index, queues } => {
                // Each member gets a run of queues, and the first `longer` members get one more.
                let (run, longer) = (queues / members, queues % members);
                vec![if index < longer * (run + 1) { index / (run + 1) } else { (index - longer) / run }]
            }
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn holders(queues: usize, members: usize, orderly: bool) -> Vec<Vec<usize>> {
        (0..queues).map(|index| Place::Listed { index, queues }.holders(members, orderly)).collect()
    }

    #[test]
    fn queues_are_averaged_in_runs() {
        assert_eq!(holders(8, 3, false).concat(), [0, 0, 0, 1, 1, 1, 2, 2]);
        assert_eq!(holders(4, 4, true).concat(), [0, 1, 2, 3]);
    }

    #[test]
    fn extra_members_share_unless_the_group_is_orderly() {
        assert_eq!(holders(2, 5, false), [vec![0, 2, 4], vec![1, 3]]);
        assert_eq!(holders(2, 5, true), [[0], [1]]);
    }
}
