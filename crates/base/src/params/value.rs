//! What a parameter may hold, and the one parser of its text.
//!
//! Letter case, surrounding quotes and white space, spaces after commas, a trailing comma and a
//! comment make no difference. Items of a list keep their case, since device names have one.

/// What a parameter accepts.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Rule {
    /// On or off.
    Flag,
    /// On or off, where any number above 0 is on, as with Open MPI's levels of verbosity.
    Level,
    /// A whole number between two bounds, in decimal or after `0x`.
    Number(i64, i64),
    /// A number of bytes between two bounds, with an optional `k`, `m` or `g`.
    Size(i64, i64),
    /// One of these words.
    Choice(&'static [&'static str]),
    /// Items with commas between them.
    List,
    /// An earlier name of the given parameter, in the same table.
    OldName(&'static str),
    /// An old parameter with no equivalent; its help text says why.
    NoEffect,
}

/// A checked value.
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Value {
    Auto,
    Number(i64),
    Word(&'static str),
    List(Vec<String>),
}

const UNITS: [(char, u32); 3] = [('G', 30), ('M', 20), ('k', 10)];

impl Rule {
    /// The value of `text`. Empty text means the default, and "auto" is valid where it is that.
    pub fn parse(self, text: &str, default: &str) -> Option<Value> {
        let text = match strip(without_comment(text)) {
            "" => default,
            text => text,
        };
        let lower = text.to_ascii_lowercase();
        if lower == "auto" && default == "auto" {
            return Some(Value::Auto);
        }
        match self {
            Self::Flag => flag(&lower).map(Value::Number),
            Self::Level => {
                let named = ["none", "error", "component", "warn", "info", "trace", "debug", "max"];
                let named = named.iter().position(|it| *it == lower).map(|index| index as i64 - 1);
                flag(&lower).or(named).or(number(&lower)).map(|it| Value::Number((it > 0).into()))
            }
            Self::Number(low, high) | Self::Size(low, high) => {
                number(&lower).filter(|n| (low..=high).contains(n)).map(Value::Number)
            }
            Self::Choice(words) => {
                // A list that starts with "off" is a switch too.
                let switched = flag(&lower).filter(|_| words[0] == "off");
                let word = words.iter().find(|it| **it == lower);
                word.or_else(|| words.get(switched? as usize)).copied().map(Value::Word)
            }
            Self::List => {
                let items = text.split(',').map(strip).filter(|item| !item.is_empty());
                Some(Value::List(items.map(String::from).collect()))
            }
            Self::OldName(_) | Self::NoEffect => Some(Value::Auto),
        }
    }

    /// What the rule accepts, in words.
    pub fn allowed(self, default: &str) -> String {
        let words = match self {
            Self::Flag => "0 or 1".into(),
            Self::Level => "0, or any level above".into(),
            Self::Number(low, i64::MAX) => format!("a number from {low} up"),
            Self::Number(low, high) => format!("a number from {low} to {high}"),
            Self::Size(low, i64::MAX) => format!("a size from {} up", size_text(low)),
            Self::Size(low, high) => {
                format!("a size from {} to {}", size_text(low), size_text(high))
            }
            Self::Choice(words) => format!("one of {}", words.join(", ")),
            Self::List => "a list with commas".into(),
            Self::OldName(name) => format!("what {name} takes"),
            Self::NoEffect => "no effect".into(),
        };
        if default == "auto" { format!("auto, or {words}") } else { words }
    }
}

/// Open MPI leaves a comment at the end of a line in the value.
fn without_comment(text: &str) -> &str {
    text.split('#').next().unwrap_or(text)
}

fn strip(text: &str) -> &str {
    text.trim_matches(|c: char| c.is_whitespace() || matches!(c, '"' | '\'' | ',' | '\u{feff}'))
}

fn flag(text: &str) -> Option<i64> {
    match text {
        "1" | "true" | "t" | "yes" | "y" | "on" | "enabled" => Some(1),
        "0" | "false" | "f" | "no" | "n" | "off" | "disabled" => Some(0),
        _ => None,
    }
}

fn number(text: &str) -> Option<i64> {
    if let Some(digits) = text.strip_prefix("0x") {
        return i64::from_str_radix(digits, 16).ok();
    }
    let text = text.strip_suffix("ib").or(text.strip_suffix('b')).unwrap_or(text);
    let scaled = UNITS
        .iter()
        .find_map(|&(unit, shift)| Some((text.strip_suffix(unit.to_ascii_lowercase())?, shift)));
    let (digits, shift) = scaled.unwrap_or((text, 0));
    let digits = digits.trim_end();
    // Scripts write "no limit" as the largest size_t.
    let whole = digits.parse::<i64>().ok().or(digits.parse::<u64>().ok().map(|_| i64::MAX))?;
    whole.checked_mul(1 << shift)
}

/// A size as a user would write it.
pub fn size_text(bytes: i64) -> String {
    match UNITS.iter().find(|(_, shift)| bytes > 0 && bytes.trailing_zeros() >= *shift) {
        Some((unit, shift)) => format!("{}{unit}", bytes >> shift),
        None => bytes.to_string(),
    }
}

/// The type of a field in a parameter table. A type that does not fit its rule is a bug.
pub trait FromValue {
    fn from_value(value: Value) -> Self;
}

macro_rules! from_number {
    ($($type:ty)*) => {$(
        impl FromValue for $type {
            fn from_value(value: Value) -> Self {
                let Value::Number(n) = value else { panic!("{value:?} is not a number") };
                n.try_into().expect("the rule's bounds fit the field")
            }
        }
    )*};
}
from_number!(u8 u16 u32 u64 usize i32 i64);

impl FromValue for bool {
    fn from_value(value: Value) -> Self {
        i64::from_value(value) != 0
    }
}

impl FromValue for &'static str {
    fn from_value(value: Value) -> Self {
        let Value::Word(word) = value else { panic!("{value:?} is not a choice") };
        word
    }
}

impl FromValue for Vec<String> {
    fn from_value(value: Value) -> Self {
        let Value::List(items) = value else { panic!("{value:?} is not a list") };
        items
    }
}

impl FromValue for () {
    fn from_value(_: Value) {}
}

impl<T: FromValue> FromValue for Option<T> {
    fn from_value(value: Value) -> Self {
        (value != Value::Auto).then(|| T::from_value(value))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn sizes_are_read_as_people_type_them() {
        for text in
            ["65536", "64k", "64K", " 64 KiB\r", "\"64k\"", "'64KB',", "0x10000", "64k # why"]
        {
            assert_eq!(Rule::Size(0, 1 << 20).parse(text, "1"), Some(Value::Number(65536)));
        }
        for text in ["64q", "1.5k", "-1", "2m", "k", "auto", "9999999999999g"] {
            assert_eq!(Rule::Size(0, 1 << 20).parse(text, "1"), None, "{text}");
        }
    }

    #[test]
    fn lists_ignore_spaces_quotes_and_a_trailing_comma() {
        let clean = Some(Value::List(vec!["eth0".into(), "enP1".into()]));
        assert_eq!(Rule::List.parse("\"eth0, enP1,\"\r", ""), clean);
    }

    #[test]
    fn words_take_any_case() {
        for (text, level) in [("100", 1), ("on", 1), ("Max", 1), ("0", 0), ("-1", 0), ("error", 0)]
        {
            assert_eq!(Rule::Level.parse(text, "0"), Some(Value::Number(level)));
        }
        assert_eq!(Rule::Flag.parse("True", "0"), Some(Value::Number(1)));
        assert_eq!(Rule::Choice(&["rndv"]).parse("RNDV", ""), Some(Value::Word("rndv")));
    }
}
