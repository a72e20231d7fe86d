//! Values as people type them on a command line.

use std::time::{Duration, SystemTime};

use jiff::Timestamp;
use jiff::civil::DateTime;
use jiff::tz::TimeZone;
use mrmq_client::StartFrom;
use mrmq_client::admin::Safety;

pub(crate) fn duration(text: &str) -> Result<Duration, String> {
    mrmq_broker::parse_duration(text).ok_or_else(|| {
        "write a number and a unit of at most weeks, such as 500ms, 5s, 1h 30m or 90d".into()
    })
}

pub(crate) fn time(text: &str) -> Result<SystemTime, String> {
    let text = text.trim();
    if let Some(age) = text.strip_suffix("ago") {
        return SystemTime::now()
            .checked_sub(duration(age)?)
            .ok_or_else(|| "that is too long ago".into());
    }
    let timestamp = match (text.parse::<i64>(), text.len()) {
        (Ok(ms), 13) => Timestamp::from_millisecond(ms),
        (Ok(seconds), 10) => Timestamp::from_second(seconds),
        _ => text
            .parse()
            .or_else(|_| TimeZone::system().to_timestamp(text.parse::<DateTime>()?)),
    };
    let usage = "write a time such as 2026-01-31T09:00:00Z, '2026-01-31 09:00' (local), '10m ago', or milliseconds since 1970";
    timestamp.map(SystemTime::from).map_err(|_| usage.into())
}

pub(crate) fn position(text: &str) -> Result<StartFrom, String> {
    match text.trim().to_ascii_lowercase().as_str() {
        "first" => Ok(StartFrom::First),
        "last" => Ok(StartFrom::Last),
        _ => time(text)
            .map(StartFrom::Time)
            .map_err(|usage| format!("use first or last, or {usage}")),
    }
}

/// What `--force` asks for.
pub(crate) fn safety(force: bool) -> Safety {
    if force {
        Safety::Forced
    } else {
        Safety::Checked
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
        for text in [
            "2026-01-31T09:00:00Z",
            " 2026-01-31 10:00+01:00",
            "1769850000000",
            "1769850000",
        ] {
            assert_eq!(time(text), Ok(expected), "{text}");
        }
        assert!(time("10m ago").unwrap().elapsed().unwrap() >= Duration::from_secs(600));
        assert!(position("42").unwrap_err().contains("first or last"));
    }

    #[test]
    fn durations_are_read_as_people_type_them() {
        for (text, ms) in [
            ("5M", 300_000),
            (" 1h 30m", 5_400_000),
            ("1.5s", 1500),
            ("2 days", 172_800_000),
        ] {
            assert_eq!(duration(text), Ok(Duration::from_millis(ms)), "{text}");
        }
        for ms in [0, 999, 61_500, 86_400_000, 90 * 86_400_000 + 3_600_000] {
            assert_eq!(
                duration(&crate::output::show_duration_ms(ms)),
                Ok(Duration::from_millis(ms))
            );
        }
        for text in ["5", "", "1y", "-5s", "18446744073709551615s1000ms"] {
            assert!(duration(text).is_err(), "{text}");
        }
    }
}
