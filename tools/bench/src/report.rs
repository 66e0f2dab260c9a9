//! The results as Markdown, aligned so that it reads well in a terminal too.

use crate::figure;
use crate::results::{Column, Results, Rival, Table};
use crate::suite::{self, SUITES};
use crate::targets::{ratio_checks, shape_checks, target};
use crate::transport::Transport;

pub fn markdown(results: &Results) -> String {
    let sections: String = results.tables.iter().map(|table| section(table) + "\n").collect();
    format!("{}\n{sections}{}", heading(results), verdict(results))
}

pub fn heading(results: &Results) -> String {
    format!(
        "{}, {} cores, Linux {}. A contender is named transport@Open MPI, or MPI@release.\n\
         A ratio says how many times better it is than the stock transport of the same Open MPI,\n\
         than the best peer, or than the baseline. ✓ and ✗ mark a target met or missed; n/a is what\n\
         it could not run.\n",
        results.cpu, results.cores, results.kernel
    )
}

pub fn section(table: &Table) -> String {
    let about = suite::position(&table.suite).map_or(table.suite.as_str(), |at| SUITES[at].about);
    let list = |name, items: Vec<String>| {
        if items.is_empty() { String::new() } else { format!("; {name}: {}", items.join(", ")) }
    };
    let mut text = format!(
        "### {about}: {}\n\nSuite `{}`{}{}; rounds: {}; measured in {} s.\n\n{}",
        table.place.title(),
        table.suite,
        list("hosts", table.hosts.clone()),
        list("ranks", table.ranks.iter().map(usize::to_string).collect()),
        table.rounds,
        table.seconds,
        values(table)
    );
    if table.challengers().next().is_some()
        && table.columns.iter().any(|it| it.is_peer() || it.baseline)
    {
        text += &format!("\n{}", ratios(table));
    }
    let notes: String = table.columns.iter().flat_map(|column| notes(table, column)).collect();
    if notes.is_empty() { text } else { format!("{text}\n{notes}") }
}

/// How many targets each Ferrule contender met, and which it missed.
pub fn verdict(results: &Results) -> String {
    let mut lines = String::new();
    for table in &results.tables {
        for column in table.challengers() {
            let mut checks = ratio_checks(table, column);
            checks.extend(shape_checks(table, column));
            let missed: Vec<_> =
                checks.iter().filter(|c| !c.met).map(|c| c.text.as_str()).collect();
            if !checks.is_empty() {
                let (all, place) = (checks.len(), table.place.name());
                let met = all - missed.len();
                lines +=
                    &format!("- {} {place}, {}: met {met} of {all}", table.suite, column.label);
                lines += &if met == all {
                    "\n".into()
                } else {
                    format!("; missed {}\n", missed.join("; "))
                };
            }
        }
    }
    if lines.is_empty() { lines } else { format!("### Targets\n\n{lines}") }
}

fn mark(met: bool) -> char {
    if met { '✓' } else { '✗' }
}

fn notes(table: &Table, column: &Column) -> Vec<String> {
    let mut notes: Vec<_> = column.failures.iter().map(|why| format!("failed on {why}")).collect();
    if let Some(profile) = column.profile.as_ref().filter(|&profile| profile != "release") {
        notes.push(format!("built with the profile {profile}, not release"));
    }
    if !column.settings.is_empty() {
        notes.push(format!("{} with `{}`", column.transport.name(), column.settings.join(" ")));
    }
    if column.transport.is_ferrule() && !column.baseline {
        notes.extend(
            shape_checks(table, column).iter().map(|c| format!("{} {}", mark(c.met), c.text)),
        );
    }
    notes.iter().map(|note| format!("- {}: {note}\n", column.label)).collect()
}

/// At least three significant digits.
fn rounded(value: f64) -> String {
    let decimals = [100.0, 10.0, 1.0].iter().filter(|&&bound| value < bound).count();
    format!("{value:.decimals$}")
}

fn values(table: &Table) -> String {
    let labels = table.columns.iter().map(|column| column.label.clone());
    let mut rows = vec![["figure".into(), "unit".into()].into_iter().chain(labels).collect()];
    for name in &table.figures {
        let cells = table.columns.iter().map(|column| match column.value(name) {
            Some(value) => rounded(value),
            None if column.transport == Transport::Limit => String::new(),
            None if name.starts_with("in_ferrule") && !column.transport.is_ferrule() => {
                String::new()
            }
            None => "n/a".into(),
        });
        rows.push(
            [format!("`{name}`"), figure::unit(name).into()].into_iter().chain(cells).collect(),
        );
    }
    grid(&rows)
}

fn ratios(table: &Table) -> String {
    let mut rows = vec![vec!["ratio".to_owned()]];
    rows.extend(table.rows().map(|name| vec![format!("`{name}`")]));
    let baseline = table.columns.iter().any(|column| column.baseline);
    let rivals =
        [Rival::Stock, Rival::BestPeer].into_iter().chain(baseline.then_some(Rival::Baseline));
    for column in table.challengers() {
        rows[0].extend([format!("{} to stock", column.label), "to best".into()]);
        rows[0].extend(baseline.then(|| "to old".into()));
        for (row, name) in rows[1..].iter_mut().zip(table.rows()) {
            row.extend(rivals.clone().map(|rival| {
                match (table.ratio(column, name, rival), target(table, column, name, rival)) {
                    (Some(ratio), Some(goal)) => {
                        format!("{ratio:.2} ({} {goal})", mark(ratio >= goal))
                    }
                    (Some(ratio), None) => format!("{ratio:.2}"),
                    (None, _) => String::new(),
                }
            }));
        }
    }
    grid(&rows)
}

/// A table whose first row is its head; all but the first column are aligned to the right.
fn grid(rows: &[Vec<String>]) -> String {
    let width = |at: usize| rows.iter().map(|row| row[at].chars().count()).max().unwrap_or(0);
    let widths: Vec<usize> = (0..rows[0].len()).map(width).collect();
    let line = |row: &Vec<String>| {
        let rest =
            row.iter().zip(&widths).skip(1).map(|(cell, &width)| format!(" {cell:>width$} |"));
        format!("| {:1$} |{2}\n", row[0], widths[0], rest.collect::<String>())
    };
    let rule: String = widths[1..].iter().map(|width| "-".repeat(width + 1) + ":|").collect();
    let body: String = rows[1..].iter().map(line).collect();
    format!("{}|{}|{rule}\n{body}", line(&rows[0]), "-".repeat(widths[0] + 2))
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::results::testing::{column, table};

    #[test]
    fn each_contender_is_judged_against_its_own_rival() {
        let columns = vec![
            column(Transport::Stock, "4", &[("lat_8", 3.0), ("mmsgs_8", 10.0)]),
            column(Transport::Stock, "5", &[("lat_8", 2.0)]),
            column(Transport::Ucx, "5", &[("lat_8", 1.0), ("mmsgs_8", 20.0)]),
            column(Transport::Mx, "4", &[("lat_8", 2.0)]),
            column(Transport::Portals4, "4", &[("lat_8", 1.0), ("mmsgs_8", 40.0)]),
            column(Transport::Limit, "4", &[("lat_8", 0.1)]),
        ];
        let tables = vec![table("yardstick", &["lat_8", "mmsgs_8"], columns)];
        let text = markdown(&Results { tables, ..Results::default() });
        let text = text.split(' ').filter(|word| !word.is_empty()).collect::<Vec<_>>().join(" ");
        for expected in [
            "| `mmsgs_8` | M/s | 10.0 | n/a | 20.0 | n/a | 40.0 | |",
            "| `lat_8` | 1.50 (✓ 1.1) | 0.50 | 3.00 | 1.00 (✗ 1.1) |",
            "mx@4: met 1 of 2; missed mmsgs_8 did not run",
            "portals4@4: met 1 of 2; missed lat_8 1.00 of 1.1",
        ] {
            assert!(text.contains(expected), "{expected} is not in\n{text}");
        }
    }

    #[test]
    fn the_mean_counts_what_the_rival_ran_and_the_pml_meets_the_old_mtl() {
        let figures = SUITES[suite::position("app").unwrap()].figures(crate::network::Place::Shm);
        let figures: Vec<_> = figures.iter().map(String::as_str).collect();
        let all = |transport, times: [f64; 3]| {
            let named = ["halo_256", "poll_0", "leftover_8388608"].into_iter().zip(times);
            column(transport, "4", &named.collect::<Vec<_>>())
        };
        let columns = vec![
            all(Transport::Ferrule, [1.0, 1.0, 1.0]),
            all(Transport::Stock, [4.0, 16.0, 900.0]),
            Column { open_mpi: String::new(), ..all(Transport::Intel, [1.0, 99.0, 900.0]) },
            Column { baseline: true, ..all(Transport::Portals4, [2.0, 2.0, 900.0]) },
        ];
        let text = ratios(&table("app", &figures, columns));
        let last = text.lines().last().unwrap().split_whitespace().collect::<Vec<_>>().join(" ");
        assert_eq!(last, "| `mean` | 8.00 | 4.00 (✓ 1.3) | 2.00 (✓ 0.92) |");
    }
}
