//! Figures are named `FAMILY_NUMBER`. The family gives the unit and says which way is better.

/// The ending of a family's name, its unit, and whether more is better. All others are times.
const UNITS: &[(&str, &str, bool)] = &[
    ("mmsgs", "M/s", true),
    ("gbytes", "GB/s", true),
    ("gups", "MUP/s", true),
    ("gflops", "Gflop/s", true),
    ("instructions", "instructions", false),
    ("in_ferrule", "instructions", false),
    ("init", "ms", false),
    ("private", "KiB", false),
    ("shared", "KiB", false),
    ("poll", "ns", false),
    ("blocked", "% CPU", false),
    ("put_memory", "MiB", false),
    ("finalize", "ms", false),
    ("run", "ms", false),
    ("memory", "KiB", false),
    ("fast", "%", true),
    ("stalls", "%", false),
    ("atomics", "a message", false),
    ("lines", "cache lines", false),
    ("in_mpi", "%", false),
];

pub fn number(figure: &str) -> Option<usize> {
    figure.rsplit_once('_')?.1.parse().ok()
}

pub fn family(figure: &str) -> &str {
    figure.rsplit_once('_').filter(|_| number(figure).is_some()).map_or(figure, |(name, _)| name)
}

fn kind(figure: &str) -> (&'static str, bool) {
    let row = UNITS.iter().find(|(ending, ..)| family(figure).ends_with(ending));
    row.map_or(("µs", false), |&(_, unit, rate)| (unit, rate))
}

pub fn unit(figure: &str) -> &'static str {
    kind(figure).0
}

/// How many times better `value` is than `other`.
pub fn ratio(figure: &str, value: f64, other: f64) -> f64 {
    if kind(figure).1 { value / other } else { other / value }
}

pub fn best_first(figure: &str, mut values: Vec<f64>) -> Vec<f64> {
    values.sort_by(f64::total_cmp);
    if kind(figure).1 {
        values.reverse();
    }
    values
}

/// The value a third of the way from the best to the worst: the seventh best of 21.
pub fn kept(figure: &str, samples: &[f64]) -> Option<f64> {
    best_first(figure, samples.to_vec()).get(samples.len().saturating_sub(1) / 3).copied()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_seventh_best_of_21_is_kept() {
        let samples: Vec<f64> = (0..21).map(|i| f64::from(i * 8 % 21 + 1)).collect();
        assert_eq!(kept("lat_8", &samples), Some(7.0));
        assert_eq!(kept("both_mmsgs_8", &samples), Some(15.0));
        assert_eq!(kept("lat_8", &[3.0]), Some(3.0));
        assert_eq!(kept("lat_8", &[]), None);
    }

    #[test]
    fn a_ratio_above_one_is_better_for_times_and_rates() {
        assert_eq!(ratio("lat_8", 1.0, 2.0), 2.0);
        assert_eq!(ratio("gbytes_1024", 1.0, 2.0), 0.5);
        assert_eq!(ratio("ring_gbytes", 4.0, 2.0), 2.0);
    }
}
