//! Answers that lack some broker groups.

use super::ByBroker;
use crate::{Error, Result};

/// What the broker groups that are up have answered, and which are missing.
///
/// An [`Admin`](super::Admin) call that lacks a broker group fails, so that a part is never taken for the whole. Its
/// error carries one of these. A list that is fetched as it is read gives all that it can, and then such an error,
/// with `()` for its answer.
///
/// ```no_run
/// use mrmq_client::admin::Partial;
///
/// # async fn example(admin: mrmq_client::Admin) -> mrmq_client::Result<()> {
/// let groups = Partial::split(admin.list_groups().await)?;
/// for group in &groups.answer {
///     println!("{} is at least {} behind", group.group, group.lag);
/// }
/// for (broker, why) in &groups.missing {
///     eprintln!("{broker} is not counted: {why}");
/// }
/// # Ok(()) }
/// ```
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct Partial<T> {
    /// What the call would have returned, as far as it is known.
    pub answer: T,
    /// Why each missing broker group is. One whose master is down is here too if the slave that answered for it may
    /// be behind. If this is empty, the answer is whole.
    pub missing: ByBroker<Error>,
}

impl<T: Send + Sync + 'static> Partial<T> {
    /// Takes the answer out of a call's result, be it whole or not. Any other error stays one.
    pub fn split(result: Result<T>) -> Result<Self>
    where
        T: Clone,
    {
        match result {
            Ok(answer) => Ok(Self {
                answer,
                missing: ByBroker::new(),
            }),
            Err(error) => error.partial().cloned().ok_or(error),
        }
    }

    /// The reverse of [`Self::split`]: the answer if it is whole, and otherwise the error that names what is missing.
    pub fn into_result(self) -> Result<T> {
        if self.missing.is_empty() {
            return Ok(self.answer);
        }
        let causes: Vec<_> = self.missing.values().map(Error::to_string).collect();
        let groups: Vec<_> = self.missing.keys().map(String::as_str).collect();
        let text = format!(
            "this does not cover {}: {}",
            groups.join(" or "),
            causes.join("; ")
        );
        Err(Error::of_partial(text, self))
    }
}

impl<T> Partial<T> {
    pub(super) fn map<U>(self, change: impl FnOnce(T) -> U) -> Partial<U> {
        Partial {
            answer: change(self.answer),
            missing: self.missing,
        }
    }
}
