//! Queue assignment, for any number of queues and members.

use proptest::prelude::*;

use crate::delivery::assignment::Placement;

fn spread(counts: &[usize]) -> usize {
    counts.iter().max().unwrap() - counts.iter().min().unwrap()
}

proptest! {
    #![proptest_config(crate::seeded::cases(2000))]

    #[test]
    fn every_queue_is_read_and_an_orderly_one_by_one_member(
        queues in 1..70usize, index: prop::sample::Index, members in 0..40usize, orderly: bool,
    ) {
        let index = index.index(queues);
        for place in [Placement::Listed { index, queues }, Placement::Removed { queue: index }, Placement::Common] {
            let holders = place.indexes(members, orderly);
            prop_assert_eq!(holders.is_empty(), members == 0);
            prop_assert!(!orderly || holders.len() <= 1);
            prop_assert!(holders.is_sorted_by(|a, b| a < b) && holders.iter().all(|holder| *holder < members));
        }
    }

    #[test]
    fn the_work_is_spread_evenly(queues in 1..70usize, members in 1..40usize, orderly: bool) {
        let holders: Vec<_> =
            (0..queues).map(|index| Placement::Listed { index, queues }.indexes(members, orderly)).collect();
        let mut held = vec![0; members];
        holders.iter().flatten().for_each(|member| held[*member] += 1);
        let sharers: Vec<_> = holders.iter().map(Vec::len).collect();

        prop_assert!(spread(&held) <= 1 && spread(&sharers) <= 1, "{holders:?}");
        // A queue is shared only so that no member idles.
        prop_assert_eq!(holders.concat().len(), if orderly { queues } else { queues.max(members) });
    }
}
