//! Showing an answer from which a broker group may be missing.

use anyhow::Result;
use futures_util::StreamExt;
use futures_util::stream::BoxStream;
use mrmq_client::admin::Partial;
use serde_json::Value;

use crate::output::{Output, Rows};

/// Shows what a call has returned. If a broker group is missing from that, it then fails, and names that group.
pub(super) fn show<T: Clone + Send + Sync + 'static>(
    result: mrmq_client::Result<T>,
    output: Output,
    show: impl FnOnce(&T, Output) -> Result<()>,
) -> Result<()> {
    let partial = Partial::split(result)?;
    let shown = show(
        &partial.answer,
        Output {
            is_partial: !partial.missing.is_empty(),
            ..output
        },
    );
    // That something was not found says nothing while a broker group is missing, so this error comes first.
    partial.into_result()?;
    shown
}

/// Shows a list as it is fetched. The rows that have come are shown also if it ends in an error.
pub(super) async fn show_list<T>(
    mut items: BoxStream<'static, mrmq_client::Result<T>>,
    mut rows: Rows<'_>,
    describe: impl Fn(T) -> Value,
    if_empty: &str,
) -> Result<()> {
    while let Some(item) = items.next().await {
        match item {
            Ok(item) => rows.add(&describe(item))?,
            Err(error) => {
                rows.print_pending()?;
                return Err(error.into());
            }
        }
    }
    Ok(rows.finish(if_empty)?)
}
