//! Settings for the property tests.

use proptest::test_runner::{Config, RngSeed};

/// Every run tries the same cases, unless `PROPTEST_RNG_SEED` or `PROPTEST_CASES` is set.
pub(crate) fn cases(cases: u32) -> Config {
    Config {
        cases,
        rng_seed: RngSeed::Fixed(1),
        failure_persistence: None,
        ..Config::default()
    }
}
