//! The table of results.

use std::fmt;
use std::process::ExitCode;

/// One figure, measured once in each round.
#[derive(Default)]
pub struct Samples(Vec<f64>);

impl Samples {
    pub fn add(&mut self, sample: f64) {
        self.0.push(sample);
        self.0.sort_by(f64::total_cmp);
    }

    fn median(&self) -> f64 {
        self.0[self.0.len() / 2]
    }
}

impl fmt::Display for Samples {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let digits = usize::from(self.median() < 100.0);
        write!(
            f,
            "{:.digits$} ({:.digits$} to {:.digits$})",
            self.median(),
            self.0[0],
            self.0[self.0.len() - 1]
        )
    }
}

#[derive(Default)]
pub struct Report {
    rows: Vec<String>,
    misses: usize,
}

impl Report {
    fn verdict(&mut self, is_met: bool) -> &'static str {
        self.misses += usize::from(!is_met);
        if is_met { "met" } else { "MISSED" }
    }

    pub fn ratio(&mut self, what: &str, ours: &Samples, other: &Samples, target: f64) {
        let ratio = ours.median() / other.median();
        let verdict = self.verdict(ratio >= target);
        self.rows.push(format!("| {what} | {ours} | {other} | {ratio:.2} | {target} or more: {verdict} |"));
    }

    pub fn at_most(&mut self, what: &str, samples: &Samples, target: f64) {
        let verdict = self.verdict(samples.median() <= target);
        self.rows.push(format!("| {what} | {samples} | | | {target} or less: {verdict} |"));
    }

    pub fn note(&mut self, what: &str, samples: &Samples) {
        self.rows.push(format!("| {what} | {samples} | | | |"));
    }

    pub fn finish(self) -> anyhow::Result<ExitCode> {
        anyhow::ensure!(!self.rows.is_empty(), "there is no part of that name");
        println!(
            "| Figure | Median (range) | Compared with | Ratio | Target |\n|---|---|---|---|---|\n{}",
            self.rows.join("\n")
        );
        Ok(if self.misses == 0 { ExitCode::SUCCESS } else { ExitCode::FAILURE })
    }
}
