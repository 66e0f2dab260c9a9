//! The report in words.

#![forbid(unsafe_code)]

use std::fmt::{self, Display};

use ferrule_base::params::size_text;

use super::{Report, SIZES};

fn mebibytes(bytes: u64) -> String {
    format!("{:.1}", bytes as f64 / f64::from(1 << 20))
}

impl Display for Report {
    fn fmt(&self, out: &mut fmt::Formatter) -> fmt::Result {
        let Self { ranks, hosts, seconds, .. } = self;
        writeln!(out, "ferrule: report of {ranks} ranks on {hosts} hosts, over {seconds:.2} s")?;
        let mut row = |label: &str, cells: [&dyn Display; 3]| {
            writeln!(out, "{label:<20}{:>18}{:>22}{:>22}", cells[0], cells[1], cells[2])
        };
        row("Link", [&"ranks", &"frames and transfers", &"MiB"])?;
        for (link, it) in &self.links {
            let bytes = mebibytes(it["bytes_sent"] + it["bytes_transferred"]);
            row(&format!("  {link}"), [&it["ranks"], &(it["sent"] + it["transfers"]), &bytes])?;
        }
        if !self.message_sizes.is_empty() {
            row("Messages, by bytes", [&"", &"sent", &"MiB"])?;
        }
        for class in &self.message_sizes {
            let (word, bound) = class.up_to_bytes.map_or(("above", SIZES[4]), |it| ("up to", it));
            let label = format!("  {word} {}", size_text(bound as i64));
            row(&label, [&"", &class.messages, &mebibytes(class.bytes)])?;
        }
        row("Waiting, seconds", [&"mean", &"least (rank)", &"most (rank)"])?;
        for it in self.waiting.iter().filter(|it| it.most_seconds > 0.0) {
            let least = format!("{:.3} ({})", it.least_seconds, it.least_rank);
            let most = format!("{:.3} ({})", it.most_seconds, it.most_rank);
            row(
                &format!("  in {}", it.place),
                [&format!("{:.3}", it.mean_seconds), &least, &most],
            )?;
        }
        if let Some(it) = self.front_ends.get("coll") {
            writeln!(
                out,
                "coll/ferrule ran {} collectives a rank.",
                it["transfers"] / it["ranks"]
            )?;
        }
        if let Some(it) = self.front_ends.get("window") {
            writeln!(out, "osc/ferrule ran {} operations in all.", it["operations"])?;
        }
        self.advice.iter().try_for_each(|advice| writeln!(out, "Advice: {advice}"))
    }
}
