//! MCA parameters, each declared once with [`params!`](crate::params!).
//!
//! A declaration yields the typed configuration, the registration with Open MPI, the checks and
//! the reference page. Every parameter is registered as text, so that [`value`] alone decides
//! what a spelling means.

#![forbid(unsafe_code)]

pub mod spelling;
pub mod value;

pub use value::{FromValue, Rule, Value, size_text};

/// The component whose name prefixes a parameter.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Owner {
    pub framework: &'static str,
    pub component: &'static str,
}

impl Owner {
    pub const MX: Self = Self { framework: "btl", component: "mx" };
    pub const MVAPI: Self = Self { framework: "btl", component: "mvapi" };
    pub const OFUD: Self = Self { framework: "btl", component: "ofud" };

    pub fn full_name(self, name: &str) -> String {
        format!("{}_{}_{name}", self.framework, self.component)
    }
}

/// One row of a parameter table.
#[derive(Debug, PartialEq, Eq)]
pub struct Param {
    pub name: &'static str,
    pub default: &'static str,
    pub rule: Rule,
    pub help: &'static str,
}

impl Param {
    /// The help text with what is allowed, as `ompi_info` shows it.
    pub fn explanation(&self) -> String {
        format!("{} ({})", self.help, self.rule.allowed(self.default))
    }
}

/// Where the text of parameters comes from.
pub trait Source {
    /// What the user set, or else the default.
    fn text(&self, owner: Owner, param: &Param) -> String;

    /// The full name under which [`text`](Self::text) was set, as a parameter may have several.
    fn name_in_force(&self, owner: Owner, param: &Param) -> String {
        owner.full_name(param.name)
    }

    /// Prints a message for the user, once for each distinct text.
    fn warn(&self, message: &str);
}

/// Pairs of a parameter's short name and its text; all others keep their defaults.
impl Source for [(&str, &str)] {
    fn text(&self, _: Owner, param: &Param) -> String {
        self.iter().find(|(name, _)| *name == param.name).map_or(param.default, |set| set.1).into()
    }

    fn warn(&self, message: &str) {
        eprintln!("{message}");
    }
}

/// Reads and checks every row of `table`. The error is a message for the user.
pub fn resolve<S: Source + ?Sized>(
    source: &S,
    owner: Owner,
    table: &[Param],
) -> Result<Vec<Value>, String> {
    table.iter().map(|param| resolve_one(source, owner, table, param)).collect()
}

fn resolve_one<S: Source + ?Sized>(
    source: &S,
    owner: Owner,
    table: &[Param],
    param: &Param,
) -> Result<Value, String> {
    let (mut set_as, mut text) = (param, source.text(owner, param));
    if text == param.default {
        let old_names = table.iter().filter(|old| old.rule == Rule::OldName(param.name));
        let mut set = old_names.map(|old| (old, source.text(owner, old)));
        (set_as, text) = set.find(|(_, text)| !text.is_empty()).unwrap_or((set_as, text));
    }
    let name = || source.name_in_force(owner, set_as);
    if param.rule == Rule::NoEffect && !text.is_empty() {
        source.warn(&format!(
            "{}: {} has no effect and can be removed: {}",
            owner.component,
            name(),
            param.help
        ));
    }
    param.rule.parse(&text, param.default).ok_or_else(|| {
        let allowed = param.rule.allowed(param.default);
        format!("{} is \"{}\", which is not allowed; set it to {allowed}", name(), text.trim())
    })
}

/// Declares a table of parameters and the struct that holds their values.
///
/// A row is `field: Type = "default", Rule, "help";`, with `field as "name"` where the
/// parameter's name is a Rust keyword. A default of `"auto"` goes with an `Option` type.
/// Rows for [`Rule::OldName`] and [`Rule::NoEffect`] have the type `()` and an empty default.
#[macro_export]
macro_rules! params {
    (
        $(#[$doc:meta])*
        $vis:vis struct $name:ident {
            $($field:ident $(as $spelt:literal)?: $type:ty = $default:literal, $rule:expr,
              $help:literal;)*
        }
    ) => {
        $(#[$doc])*
        #[derive(Clone, Debug)]
        $vis struct $name {
            $(#[doc = $help] pub $field: $type,)*
        }

        impl $name {
            pub const TABLE: &'static [$crate::params::Param] = {
                use $crate::params::Rule::*;
                &[$($crate::params::Param {
                    name: [$($spelt,)? stringify!($field)][0],
                    default: $default,
                    rule: $rule,
                    help: $help,
                },)*]
            };

            /// Reads and checks the parameters. The error is a message for the user.
            pub fn load<S: $crate::params::Source + ?Sized>(
                source: &S,
                owner: $crate::params::Owner,
            ) -> Result<Self, String> {
                let mut values = $crate::params::resolve(source, owner, Self::TABLE)?.into_iter();
                Ok(Self {
                    $($field: $crate::params::FromValue::from_value(
                        values.next().expect("one value for each row"),
                    ),)*
                })
            }
        }
    };
}

#[cfg(test)]
mod tests {
    use super::Owner;

    params! {
        struct Sample {
            limit: usize = "4k", Size(64, 1 << 20), "A limit";
            own as "self": bool = "0", Flag, "A switch";
            depth: Option<u32> = "auto", Number(1, 9), "A depth";
            first_size: () = "", OldName("limit"), "The old name";
        }
    }

    fn load(set: &[(&str, &str)]) -> Result<Sample, String> {
        Sample::load(set, Owner::MX)
    }

    #[test]
    fn defaults_apply_when_nothing_is_set() {
        let Sample { limit, own, depth, first_size: () } = load(&[]).unwrap();
        assert_eq!((limit, own, depth), (4096, false, None));
    }

    #[test]
    fn an_old_name_sets_its_successor_unless_that_is_set() {
        assert_eq!(load(&[("first_size", "1k")]).unwrap().limit, 1024);
        assert_eq!(load(&[("first_size", "1k"), ("limit", "2k")]).unwrap().limit, 2048);
    }

    #[test]
    fn a_bad_value_is_reported_with_its_name_and_what_is_allowed() {
        assert_eq!(
            load(&[("first_size", "1")]).unwrap_err(),
            "btl_mx_first_size is \"1\", which is not allowed; set it to a size from 64 to 1M"
        );
        assert!(load(&[("self", "maybe")]).unwrap_err().starts_with("btl_mx_self is \"maybe\""));
    }
}
