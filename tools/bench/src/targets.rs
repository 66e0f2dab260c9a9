//! The speed that Ferrule is held to.

use crate::figure;
use crate::network::Place::{self, Shm, Tcp};
use crate::results::Rival::{self, Baseline, BestPeer, Stock};
use crate::results::{Column, MEAN, Table};
use crate::transport::Transport::{self, Ferrule, Mx, Portals4};

/// Who, where, in which suites and against whom; then how many times better, by figure, by family
/// or for all (`*`). The first that fits counts.
type Row = (Transport, &'static [Place], &'static str, Rival, &'static str);

#[rustfmt::skip]
const TARGETS: &[Row] = &[
    (Ferrule, &[Shm], "yardstick", BestPeer, "mean=1.35 lat_8=1.15 mmsgs_8=1.4"),
    (Ferrule, &[Shm], "yardstick", Baseline, "mean=1 lat_8=1 mmsgs_8=1"),
    (Ferrule, &[Shm], "app", BestPeer,
        "mean=1.3 halo_256=1.3 restart_256=1.5 solver_256=1.5 barrier_0=1.4 allreduce_8=1.7 \
         allreduce_256=1.7 allreduce_4096=1.1 allreduce_65536=1.05 allreduce_1048576=1 \
         iallreduce_8=2 bcast_8=1.3 bcast_4096=1.1 allgather_8=1.5 allgather_4096=1.1 \
         alltoall_8=1.5 alltoall_4096=1.1 leftover=10 counter_8=1.5 *=0.97"),
    (Ferrule, &[Tcp], "app", BestPeer, "mean=1.2 restart_256=1.5 leftover=10 counter_8=1.8 *=0.97"),
    (Ferrule, &[Shm], "crowded", Stock,
        "barrier_0=1.5 allreduce_8=2.5 allreduce_256=2.5 allreduce_4096=2 iallreduce_8=2 \
         allgather_8=2"),
    (Ferrule, &[Shm], "packed", Stock, "mean=2.5 *=1"),
    (Ferrule, &[Shm], "nwchem", Stock, "*=1.1"),
    (Ferrule, &[Tcp], "nwchem", Stock, "*=2"),
    (Ferrule, &[Tcp], "coarrays", Stock, "*=1.3"),
    (Ferrule, &[Shm, Tcp], "onesided", BestPeer, "*=1"),
    (Ferrule, &[Shm, Tcp], "hpcc lammps petsc gromacs coarrays", Stock, "*=1"),
    (Ferrule, &[Shm], "scale", Stock, "shared=1"),
    (Ferrule, &[Shm], "full", Stock, "stencil_memory=1 dense_memory=1"),
    (Ferrule, &[Shm, Tcp], "yardstick", Baseline, WITHIN_NOISE),
    (Mx, &[Shm, Tcp], "yardstick", Baseline, WITHIN_NOISE),
    (Portals4, &[Shm, Tcp], "yardstick", Baseline, WITHIN_NOISE),
    (Ferrule, &[Shm, Tcp], "app", Baseline, "*=0.92"),
    (Mx, &[Shm], "yardstick", Stock,
        "lat_8=1.1 lat_8192=2 lat_65536=1.5 lat_1048576=1.25 mmsgs_8=1 gbytes_1048576=1"),
    (Mx, &[Tcp], "yardstick", Stock, "lat_8=1.1 lat_65536=1 mmsgs_8=3 gbytes_1048576=0.95"),
    (Mx, &[Shm, Tcp], "curve netpipe hpcc lammps", Stock, "*=1"),
    (Mx, &[Shm], "scale", Stock, "shared=1"),
    (Portals4, &[Shm], "yardstick", BestPeer,
        "lat_8=1.1 lat_1024=1.1 lat_8192=1.1 lat_65536=1.25 lat_1048576=1.5 lat_4194304=1.5 \
         mmsgs_8=1.5 gbytes_1024=1.25 gbytes_8192=1.25 gbytes_65536=1.25 gbytes_1048576=1.25 \
         deep_2000=1.1"),
    (Portals4, &[Tcp], "yardstick", BestPeer,
        "lat_8=1.05 lat_8192=1.05 lat_65536=1.05 mmsgs_8=10 gbytes_1024=3 gbytes_1048576=1.1"),
    (Portals4, &[Shm, Tcp], "patterns threads onesided", BestPeer, "*=1"),
    (Portals4, &[Shm, Tcp], "netpipe hpcc lammps", Stock, "*=1"),
    (Portals4, &[Shm], "scale", Stock, "shared=1"),
];

/// How far two runs of one build differ.
const WITHIN_NOISE: &str = "mmsgs=0.85 *=0.92";

/// The most that a figure of `hazards` may be: so many of its unit, or times another figure.
const BOUNDS: &[(&str, f64, Option<&str>)] = &[
    ("put_memory_1000000", 50.0, None),
    ("flood_400000", 5.0, Some("flood_10000")),
    ("held_500", 650.0, None),
    ("wildcard_20000", 5.0, Some("wildcard_1000")),
    ("cancel_20000", 5.0, Some("cancel_1000")),
    ("finalize_2000", 2000.0, None),
];

/// How much slower two ranks may talk in a large job than in one of their own.
const MOST_GROWTH: f64 = 1.2;

/// A step is a time that grows this much faster than the size, or falls by this factor.
const STEP: f64 = 1.2;

/// Longer messages outgrow the caches, which raises their cost by the byte on every transport.
const LONGEST_FOR_STEPS: usize = 4 << 20;

/// The ratio that a column has to reach.
pub fn target(table: &Table, column: &Column, name: &str, rival: Rival) -> Option<f64> {
    let rows = TARGETS.iter().filter(|&&(who, places, suites, against, _)| {
        (who, against) == (column.transport, rival)
            && places.contains(&table.place)
            && suites.split(' ').any(|suite| suite == table.suite)
    });
    // The share in MPI explains a time, and is no aim of its own.
    let rows = rows.filter(|_| !name.ends_with("_in_mpi"));
    let mut entries = rows.flat_map(|row| row.4.split(' ')).filter_map(|text| text.split_once('='));
    entries.find(|(key, _)| ["*", name, figure::family(name)].contains(key))?.1.parse().ok()
}

/// A target, and how a column did.
pub struct Check {
    pub met: bool,
    pub text: String,
}

impl Check {
    fn not_run(name: &str) -> Self {
        Self { met: false, text: format!("{name} did not run") }
    }
}

/// The targets on ratios. One without a rival in the run is not judged.
pub fn ratio_checks(table: &Table, column: &Column) -> Vec<Check> {
    let check = |name: &str, rival| {
        let wanted = target(table, column, name, rival)?;
        if rival == Baseline && !table.columns.iter().any(|other| other.baseline) {
            return None;
        }
        if name != MEAN && column.value(name).is_none() {
            return Some(Check::not_run(name));
        }
        let ratio = table.ratio(column, name, rival)?;
        let whom = if rival == Baseline { " to the baseline" } else { "" };
        Some(Check { met: ratio >= wanted, text: format!("{name} {ratio:.2} of {wanted}{whom}") })
    };
    let all = |name| [Stock, BestPeer, Baseline].map(|rival| check(name, rival));
    table.rows().flat_map(all).flatten().collect()
}

/// The targets on how a column's own figures relate to each other.
pub fn shape_checks(table: &Table, column: &Column) -> Vec<Check> {
    match table.suite.as_str() {
        "curve" if column.sizes("lat").len() > 1 => {
            let steps = steps(column);
            let list = if steps.is_empty() { "none".into() } else { steps.join(", ") };
            vec![Check { met: steps.is_empty(), text: format!("steps in the curve: {list}") }]
        }
        "scale" => {
            let growth = |ranks: usize| {
                let by =
                    column.value(&format!("quiet_lat_{ranks}"))? / column.value("quiet_lat_2")?;
                let text = format!("latency at {ranks} ranks is {by:.2} times that at 2");
                Some(Check { met: by < MOST_GROWTH, text })
            };
            column.sizes("quiet_lat").into_iter().filter(|&n| n > 2).filter_map(growth).collect()
        }
        "hazards" => {
            let within = |&(name, most, other): &(&str, f64, Option<&str>)| {
                table.figures.iter().find(|figure| *figure == name)?;
                let Some(value) = column.value(name) else { return Some(Check::not_run(name)) };
                let value = value / other.map_or(Some(1.0), |it| column.value(it))?;
                let unit = other.map_or(figure::unit(name).into(), |it| format!("times {it}"));
                let text = format!("{name} is {value:.1} {unit}, of at most {most}");
                Some(Check { met: value <= most, text })
            };
            BOUNDS.iter().filter_map(within).collect()
        }
        _ => Vec::new(),
    }
}

/// Compares neighbouring sizes within each round, where the machine was in the same state, and
/// believes a step that most rounds show.
fn steps(column: &Column) -> Vec<String> {
    let step = |pair: &[usize]| {
        let [small, large] = [pair[0], pair[1]].map(|size| &column.samples[&format!("lat_{size}")]);
        let mut factors: Vec<f64> = small.iter().zip(large).map(|(from, to)| to / from).collect();
        factors.sort_by(f64::total_cmp);
        let (low, high) = (factors[(factors.len() - 1) / 2], factors[factors.len() / 2]);
        let rises = low > STEP * pair[1] as f64 / pair[0] as f64;
        let factor = if rises { low } else { high };
        (rises || high < 1.0 / STEP)
            .then(|| format!("×{factor:.2} from {} to {}", pair[0], pair[1]))
    };
    column
        .sizes("lat")
        .windows(2)
        .filter(|pair| pair[1] <= LONGEST_FOR_STEPS)
        .filter_map(step)
        .collect()
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::results::testing::column;
    use crate::suite::choose;

    #[test]
    fn every_target_names_a_figure_that_is_measured() {
        for &(_, places, suites, _, entries) in TARGETS {
            for (suite, &place) in
                suites.split(' ').flat_map(|s| places.iter().map(move |p| (s, p)))
            {
                let (suite, mut figures) = choose(&[suite.into()], &[], place).unwrap().remove(0);
                figures.extend(suite.mean.then(|| MEAN.into()));
                for (key, ratio) in entries.split(' ').map(|text| text.split_once('=').unwrap()) {
                    let named = |name: &String| ["*", name, figure::family(name)].contains(&key);
                    assert!(figures.iter().any(named) && ratio.parse::<f64>().is_ok(), "{key}");
                }
            }
        }
    }

    #[test]
    fn every_bound_names_figures_that_are_measured() {
        let figures = choose(&["hazards".into()], &[], Shm).unwrap().remove(0).1;
        for name in BOUNDS.iter().flat_map(|bound| [Some(bound.0), bound.2]).flatten() {
            assert!(figures.contains(&name.into()), "{name}");
        }
    }

    #[test]
    fn a_jump_or_a_drop_is_a_step_and_steady_growth_is_not() {
        let times = [("lat_64", 1.0), ("lat_128", 2.0), ("lat_192", 4.0), ("lat_1024", 3.0)];
        let found = steps(&column(Mx, "4", &times));
        assert_eq!(found, ["×2.00 from 128 to 192", "×0.75 from 192 to 1024"]);
    }
}
