//! The components that Ferrule offers, with the parameters and counters of each.

#![forbid(unsafe_code)]

use ferrule_base::params::{Owner, Param, Rule};
use ferrule_base::stats::Stats;

use crate::{btl, mtl, pml};

pub struct Component {
    pub owner: Owner,
    /// Its parameter tables.
    pub tables: &'static [&'static [Param]],
    /// The counters that it shows as MPI_T variables.
    pub stats: &'static [fn() -> &'static Stats],
}

impl Component {
    /// Every parameter with its name after the component's prefix.
    pub fn params(&self) -> Vec<(String, &'static Param)> {
        let own = self.tables.iter().copied().flatten().map(|param| (param.name.into(), param));
        let links = LINKS.iter().filter(|_| self.owner == pml::component::OWNER);
        let borrowed =
            links.flat_map(|link| link.table.iter().filter_map(|it| Some((link.name(it)?, it))));
        own.chain(borrowed).collect()
    }
}

/// The parameters of a link, which belong to a BTL and which the PML has too.
pub struct Borrowed {
    pub table: &'static [Param],
    /// What the PML puts before their names.
    pub prefix: &'static str,
}

impl Borrowed {
    /// The PML's name for `param`. It has none for what only old job scripts set.
    fn name(&self, param: &Param) -> Option<String> {
        let is_current = !matches!(param.rule, Rule::OldName(_) | Rule::NoEffect);
        (is_current && self.table.contains(param)).then(|| format!("{}{}", self.prefix, param.name))
    }
}

pub const LINKS: &[Borrowed] = &[
    Borrowed { table: ferrule_link::shm::Config::TABLE, prefix: "" },
    Borrowed { table: ferrule_link::tcp::Config::TABLE, prefix: "" },
    #[cfg(feature = "verbs")]
    Borrowed { table: ferrule_link::rc::Config::TABLE, prefix: "rc_" },
    #[cfg(feature = "verbs")]
    Borrowed { table: ferrule_link::ud::Config::TABLE, prefix: "ud_" },
    #[cfg(feature = "verbs")]
    Borrowed { table: ferrule_link::rdma::Config::TABLE, prefix: "rdma_" },
];

/// The names that set `owner`'s `param`, its own first. The PML and the MTLs honour each other's.
pub fn spellings(owner: Owner, param: &Param) -> Vec<(Owner, String)> {
    let has = |component: &&Component| component.tables.iter().any(|table| table.contains(param));
    let is_matcher = |owner: Owner| matches!(owner.framework, "pml" | "mtl");
    let others =
        ALL.iter().filter(|it| is_matcher(owner) && is_matcher(it.owner) && it.owner != owner);
    let owners = [owner].into_iter().chain(others.filter(has).map(|it| it.owner));
    let tables = ALL.iter().filter(|it| it.owner == owner).flat_map(|it| it.tables);
    let links = tables.flat_map(|&table| LINKS.iter().filter(move |link| link.table == table));
    let in_pml = links.filter_map(|link| Some((pml::component::OWNER, link.name(param)?)));
    owners.map(|owner| (owner, param.name.into())).chain(in_pml).collect()
}

pub const ALL: &[Component] = &[
    pml::component::COMPONENT,
    crate::osc::component::COMPONENT,
    btl::mx::COMPONENT,
    btl::mvapi::COMPONENT,
    btl::ofud::COMPONENT,
    mtl::component::PORTALS4,
    mtl::component::FERRULE,
    crate::coll::component::COMPONENT,
];

/// The component that a shim was built as.
pub fn named(framework: &str, name: &str) -> &'static Component {
    let is_it =
        |each: &&Component| (each.owner.framework, each.owner.component) == (framework, name);
    ALL.iter().find(is_it).expect("a shim has a known name")
}

#[cfg(test)]
mod tests {
    #[test]
    fn no_component_has_two_parameters_of_one_name() {
        for component in super::ALL {
            let mut names = std::collections::BTreeSet::new();
            for (name, _) in component.params() {
                assert!(names.insert(name.clone()), "{}", component.owner.full_name(&name));
            }
        }
    }
}
