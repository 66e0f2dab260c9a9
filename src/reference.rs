//! Generates `docs/parameters.md`, and checks that the committed page is current.

use ferrule_base::params::{Param, Rule};
use ferrule_base::stats::Stats;

use crate::component::{self, Component};
use crate::pml;

const PAGE: &str = concat!(env!("CARGO_MANIFEST_DIR"), "/docs/parameters.md");

const INTRODUCTION: &str = "\
<!-- Generated from the parameter tables by `make docs`. -->
# Parameters

Ferrule's settings are MCA parameters. These three do the same:

| Where | Form |
|---|---|
| Command line | `mpirun --mca pml_ferrule_short_limit 8k ...` |
| Environment | `export OMPI_MCA_pml_ferrule_short_limit=8k` |
| `~/.openmpi/mca-params.conf` | `pml_ferrule_short_limit = 8k` |

`ompi_info --param pml ferrule --level 9` shows the values in force. In a value, letter case (but for
the names of devices), quotes, spaces, a trailing comma, a trailing `# comment` and a Windows line
end make no difference. Sizes take `k`, `M` and `G`, as powers of 1024; switches also take `true`,
`yes` and `on`. A bad value ends the job with what is allowed, and a misspelt name gets a warning.
Give all ranks of a job the same values.

A heading gives the prefixes of the names below it. Those of the PML, the MTLs and a link's BTL are
synonyms: any of them sets the parameter, and one set for the job beats one in a file.
";

const COUNTERS: &str = "
## Counters

Each link keeps these, and `summary` prints them. As MPI_T performance variables they are named
`<framework>_<component>_<link>_<counter>`, such as `pml_ferrule_shm_bytes_sent`. Those that do not apply
to a link stay at zero.

| Counter | Meaning |
|---|---|
";

fn row(param: &Param) -> String {
    let Param { name, default, rule, help } = param;
    let allowed = match rule {
        Rule::OldName(_) => String::new(),
        rule => rule.allowed(default),
    };
    let default = if default.is_empty() { String::new() } else { format!("`{default}`") };
    format!("| `{name}` | {default} | {allowed} | {} |\n", help.replace('*', r"\*"))
}

/// The components that have this very table.
fn owners(table: &[Param]) -> Vec<String> {
    let has = |each: &&Component| each.tables.contains(&table);
    let borrowed = component::LINKS.iter().filter(|link| link.table == table);
    let in_pml = borrowed.map(|link| pml::component::OWNER.full_name(link.prefix));
    in_pml.chain(component::ALL.iter().filter(has).map(|each| each.owner.full_name(""))).collect()
}

fn page() -> String {
    let mut sections: Vec<(Vec<String>, Vec<&[Param]>)> = Vec::new();
    for &table in component::ALL.iter().flat_map(|each| each.tables) {
        let owners = owners(table);
        match sections.iter_mut().find(|section| section.0 == owners) {
            Some((_, tables)) if tables.contains(&table) => {}
            Some((_, tables)) => tables.push(table),
            None => sections.push((owners, vec![table])),
        }
    }
    let mut page = INTRODUCTION.to_owned();
    for (owners, tables) in sections {
        page += &format!("\n## `{}`\n\n", owners.join("`, `"));
        page += "| Name | Default | Allowed | Meaning |\n|---|---|---|---|\n";
        page.extend(tables.into_iter().flatten().map(row));
    }
    page += COUNTERS;
    page.extend(Stats::new("").rows().map(|(name, help, _)| format!("| `{name}` | {help} |\n")));
    page
}

#[test]
fn the_committed_page_is_current() {
    if std::env::var_os("FERRULE_WRITE_DOCS").is_some() {
        std::fs::write(PAGE, page()).unwrap();
    }
    assert!(std::fs::read_to_string(PAGE).unwrap() == page(), "run `make docs`");
}
