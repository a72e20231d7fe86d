//! Values as people type them on a command line.

use std::time::{Duration, SystemTime};

use jiff::Timestamp;
use jiff::civil::DateTime;
use jiff::tz::TimeZone;
use mrmq_client::StartFrom;

pub(crate) fn duration(text: &str) -> Result<Duration, String> {
    // In lower case, because to the parser "M" is a month.
    humantime::parse_duration(&text.trim().to_ascii_lowercase())
        .map_err(|_| "write a number and a unit, such as 500ms, 5s, 30m, 2h or 1d".into())
}

pub(crate) fn time(text: &str) -> Result<SystemTime, String> {
    let text = text.trim();
    if let Some(age) = text.strip_suffix("ago") {
        return SystemTime::now().checked_sub(duration(age)?).ok_or_else(|| "that is too long ago".into());
    }
    let timestamp = match (text.parse::<i64>(), text.len()) {
        (Ok(ms), 13) => Timestamp::from_millisecond(ms),
        (Ok(seconds), 10) => Timestamp::from_second(seconds),
        _ => text.parse().or_else(|_| TimeZone::system().to_timestamp(text.parse::<DateTime>()?)),
    };
    let usage = "write a time such as 2026-01-31T09:00:00Z, '2026-01-31 09:00' (local), '10m ago', or milliseconds since 1970";
    timestamp.map(SystemTime::from).map_err(|_| usage.into())
}

pub(crate) fn position(text: &str) -> Result<StartFrom, String> {
    match text.trim().to_ascii_lowercase().as_str() {
        "first" => Ok(StartFrom::First),
        "last" => Ok(StartFrom::Last),
        _ => time(text).map(StartFrom::Time).map_err(|usage| format!("use first or last, or {usage}")),
    }
}

pub(crate) fn assignment(text: &str) -> Result<(String, String), String> {
    text.split_once('=')
        .map(|(name, value)| (name.into(), value.into()))
        .ok_or_else(|| "write NAME=VALUE".into())
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn one_moment_can_be_written_several_ways() {
        let expected = SystemTime::UNIX_EPOCH + Duration::from_secs(1_769_850_000);
        for text in ["2026-01-31T09:00:00Z", " 2026-01-31 10:00+01:00", "1769850000000", "1769850000"] {
            assert_eq!(time(text), Ok(expected), "{text}");
        }
        assert!(time("10m ago").unwrap().elapsed().unwrap() >= Duration::from_secs(600));
        assert!(position("42").unwrap_err().contains("first or last"));
    }

    #[test]
    fn a_capital_m_is_minutes() {
        assert_eq!(duration("5M"), Ok(Duration::from_secs(300)));
        assert!(duration("5").is_err());
    }
}
