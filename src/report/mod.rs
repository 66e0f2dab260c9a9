//! One report for the whole job, which rank 0 prints when `MPI_Finalize` begins.

mod advice;
pub mod ports;
pub mod tally;
mod text;

use std::collections::BTreeMap;
use std::time::Instant;

use ferrule_base::Runtime;
use once_cell::sync::OnceCell;
use serde::Serialize;

use self::tally::{SIZES, TALLY};
use crate::component::ALL;
use crate::ompi::shim::{Spread, shim};
use crate::ompi::{self, RUNTIME, entry};

/// Every rank gives the same list of numbers, whatever its build has.
const LINKS: [&str; 4] = ["shm", "rc", "ud", "tcp"];
const FRONT_ENDS: [&str; 3] = ["pml", "coll", "window"];
const WAITS: [&str; 3] = ["messages", "collectives", "windows"];

/// When the report was asked for, and whether as JSON.
static REQUEST: OnceCell<(Instant, bool)> = OnceCell::new();

#[derive(Default, Serialize)]
struct Report {
    ranks: u64,
    hosts: u64,
    seconds: f64,
    /// The counters of each link that carried something, summed over the ranks.
    links: BTreeMap<&'static str, Counters>,
    /// The same for messages, collectives and windows.
    front_ends: BTreeMap<&'static str, Counters>,
    message_sizes: Vec<SizeClass>,
    waiting: Vec<Wait>,
    advice: Vec<String>,
}

/// With `ranks`, the number of those that used it.
type Counters = BTreeMap<&'static str, u64>;

#[derive(Serialize)]
struct SizeClass {
    /// Absent for the last.
    up_to_bytes: Option<usize>,
    messages: u64,
    bytes: u64,
}

#[derive(Serialize)]
struct Wait {
    #[serde(rename = "in")]
    place: &'static str,
    mean_seconds: f64,
    least_seconds: f64,
    least_rank: i32,
    most_seconds: f64,
    most_rank: i32,
}

pub fn request(is_json: bool) {
    extern "C" fn at_finalize() {
        entry(print);
    }
    REQUEST.get_or_init(|| {
        tally::turn_on();
        (shim().at_finalize)(at_finalize);
        (Instant::now(), is_json)
    });
}

fn print() {
    let &(start, is_json) = REQUEST.get().expect("it was asked for");
    let mut own = Vec::new();
    Report::new(start, |number| {
        own.push(number);
        Spread::default()
    });
    let mut all = vec![Spread::default(); own.len()];
    // SAFETY: both have that many numbers, and every rank is at the start of `MPI_Finalize`.
    let is_whole = unsafe { (shim().spread)(own.as_ptr(), own.len(), all.as_mut_ptr()) };
    if is_whole && RUNTIME.me().rank == 0 {
        let mut all = all.into_iter();
        let mut report = Report::new(start, |_| all.next().expect("the numbers are as before"));
        report.advice = advice::give(&report);
        let json = || serde_json::to_string(&report).expect("its keys are strings");
        ompi::print(&if is_json { json() } else { report.to_string() });
    }
}

impl Report {
    /// `spread` gives the whole job's figures for each of this rank's, in a fixed order.
    fn new(start: Instant, mut spread: impl FnMut(f64) -> Spread) -> Self {
        let ranks = RUNTIME.job_size() as u64;
        let hosts = spread(1.0 / RUNTIME.local_size() as f64).sum.round() as u64;
        let seconds = spread(start.elapsed().as_secs_f64()).most;
        let mut sum = |number: u64| spread(number as f64).sum as u64;
        let [links, front_ends] = [&LINKS[..], &FRONT_ENDS].map(|names| {
            let all = names.iter().map(|&name| (name, counters(name, &mut sum)));
            all.filter(|(_, counters)| counters["ranks"] > 0).collect()
        });
        let classes = TALLY.sizes.iter().enumerate().map(|(class, [messages, bytes])| SizeClass {
            up_to_bytes: SIZES.get(class).copied(),
            messages: sum(messages.get()),
            bytes: sum(bytes.get()),
        });
        let message_sizes = classes.filter(|class| class.messages > 0).collect();
        let own = TALLY.nanoseconds.each_ref().map(|it| it.get() as f64 / 1e9);
        let places = WAITS.into_iter().zip(own).chain([("all", own.iter().sum())]);
        let waiting = places.map(|(place, seconds)| {
            let Spread { sum, least, most, least_rank, most_rank } = spread(seconds);
            let mean_seconds = sum / ranks as f64;
            Wait {
                place,
                mean_seconds,
                least_seconds: least,
                least_rank,
                most_seconds: most,
                most_rank,
            }
        });
        let waiting = waiting.collect();
        Self {
            ranks,
            hosts,
            seconds,
            links,
            front_ends,
            message_sizes,
            waiting,
            advice: Vec::new(),
        }
    }
}

fn counters(name: &'static str, sum: &mut impl FnMut(u64) -> u64) -> Counters {
    let mut all = ALL.iter().flat_map(|component| component.stats).map(|stats| stats());
    let absent = ferrule_base::stats::Stats::new(name);
    let stats = all.find(|stats| stats.name == name).unwrap_or(&absent);
    let own = stats.rows().map(|(name, _, counter)| (name, counter.get()));
    own.chain([("ranks", (stats.traffic() > 0).into())]).map(|(name, it)| (name, sum(it))).collect()
}
