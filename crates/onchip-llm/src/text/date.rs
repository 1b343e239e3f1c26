//! Today's date, which some chat templates put in the system message.

const MONTHS: [&str; 12] = [
    "January",
    "February",
    "March",
    "April",
    "May",
    "June",
    "July",
    "August",
    "September",
    "October",
    "November",
    "December",
];
/// From the first day of 1970.
const WEEKDAYS: [&str; 7] =
    ["Thursday", "Friday", "Saturday", "Sunday", "Monday", "Tuesday", "Wednesday"];

/// C's `strftime` in UTC, for `seconds` since 1970. It gives `None` for a field that it does not know.
pub(super) fn format(pattern: &str, seconds: u64) -> Option<String> {
    let days = seconds / 86_400;
    let (mut year, mut month, mut day) = (1970, 0, days);
    while day >= month_length(year, month) {
        day -= month_length(year, month);
        (year, month) = if month == 11 { (year + 1, 0) } else { (year, month + 1) };
    }
    let weekday = WEEKDAYS[(days % 7) as usize];
    let (mut text, mut characters) = (String::new(), pattern.chars().peekable());
    while let Some(character) = characters.next() {
        if character != '%' {
            text.push(character);
            continue;
        }
        let width = if characters.next_if_eq(&'-').is_some() { 1 } else { 2 };
        let two_digits = |number: u64| format!("{number:0width$}");
        text += &match characters.next()? {
            'Y' => year.to_string(),
            'y' => two_digits(year % 100),
            'm' => two_digits(month as u64 + 1),
            'B' => MONTHS[month].into(),
            'b' => MONTHS[month][..3].into(),
            'd' => two_digits(day + 1),
            'A' => weekday.into(),
            'a' => weekday[..3].into(),
            'H' => two_digits(seconds / 3600 % 24),
            'M' => two_digits(seconds / 60 % 60),
            'S' => two_digits(seconds % 60),
            '%' => "%".into(),
            _ => return None,
        };
    }
    Some(text)
}

fn month_length(year: u64, month: usize) -> u64 {
    let leap = year.is_multiple_of(4) && (!year.is_multiple_of(100) || year.is_multiple_of(400));
    [31, 28 + u64::from(leap), 31, 30, 31, 30, 31, 31, 30, 31, 30, 31][month]
}

#[cfg(test)]
mod tests {
    use super::format;

    #[test]
    fn dates_follow_the_calendar() {
        assert_eq!(format("%a %d %b %Y", 0).unwrap(), "Thu 01 Jan 1970");
        assert_eq!(
            format("%A, %B %d %H:%M:%S", 1_709_251_199).unwrap(),
            "Thursday, February 29 23:59:59"
        );
        assert_eq!(format("%Y-%m-%d 100%%", 4_107_542_400).unwrap(), "2100-03-01 100%");
        assert_eq!(format("%-d/%-m/%y", 0).unwrap(), "1/1/70");
        assert_eq!((format("%Q", 0), format("%", 0)), (None, None));
    }
}
