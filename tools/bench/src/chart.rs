//! SVG charts of latency and bandwidth by message size.

use std::path::Path;

use anyhow::Result;
use plotters::prelude::*;

use crate::network::Place;
use crate::results::{Column, Results, Table};

/// By transport; told apart with the common forms of colour blindness too.
const COLOURS: [RGBColor; 7] = [
    RGBColor(200, 40, 40),
    RGBColor(110, 110, 110),
    RGBColor(0, 114, 178),
    RGBColor(86, 180, 233),
    RGBColor(0, 158, 115),
    RGBColor(230, 159, 0),
    RGBColor(204, 121, 167),
];
const FONT: &str = "sans-serif";

/// Latency is drawn up to this size, and bandwidth shows the rest.
const LONGEST_FOR_LATENCY: usize = 65536;

#[derive(Clone, Copy, PartialEq)]
enum Quantity {
    Latency,
    Bandwidth,
}

/// Draws each place from its curve, or else from the yardstick's few sizes.
pub fn draw_all(results: &Results, dir: &Path) -> Result<()> {
    for place in [Place::Shm, Place::Tcp, Place::Cluster] {
        let find = |suite| results.tables.iter().find(|t| t.suite == suite && t.place == place);
        let table = find("curve").or_else(|| find("yardstick"));
        for (quantity, name) in [(Quantity::Latency, "latency"), (Quantity::Bandwidth, "bandwidth")]
        {
            let path = dir.join(format!("{name}-{}.svg", place.name()));
            let _ = std::fs::remove_file(&path); // that of an earlier run
            table.map_or(Ok(()), |table| draw(table, quantity, &path))?;
        }
    }
    Ok(())
}

/// Both the size and a latency are given as logarithms, to get round ticks on each axis.
fn points(column: &Column, quantity: Quantity) -> Vec<(f64, f64)> {
    let point = |size: usize| {
        let time = column.value(&format!("lat_{size}")).filter(|&time| time > 0.0 && size > 0)?;
        let height = match quantity {
            Quantity::Latency => (size <= LONGEST_FOR_LATENCY).then_some(time.log2())?,
            Quantity::Bandwidth => (size >= 256).then_some(size as f64 / time / 1e3)?,
        };
        Some(((size as f64).log2(), height))
    };
    column.sizes("lat").into_iter().filter_map(point).collect()
}

fn size_label(exponent: &f64) -> String {
    let exponent = exponent.round() as usize;
    format!("{} {}", 1 << (exponent % 10), ["B", "KiB", "MiB", "GiB"][exponent / 10])
}

fn span(values: impl Iterator<Item = f64>) -> (f64, f64) {
    values.fold((f64::MAX, f64::MIN), |(low, high), value| (low.min(value), high.max(value)))
}

fn draw(table: &Table, quantity: Quantity, path: &Path) -> Result<()> {
    let lines = table.columns.iter().filter(|column| !column.baseline);
    let lines = lines.map(|column| (column, points(column, quantity)));
    let lines: Vec<_> = lines.filter(|(_, points)| points.len() > 1).collect();
    if lines.is_empty() {
        return Ok(());
    }
    let all = || lines.iter().flat_map(|(_, points)| points);
    let ((left, right), (low, high)) = (span(all().map(|p| p.0)), span(all().map(|p| p.1)));
    let (title, axis, heights) = match quantity {
        Quantity::Latency => ("Latency", "µs, one way (lower is better)", low.floor()..high.ceil()),
        Quantity::Bandwidth => ("Ping-pong bandwidth", "GB/s (higher is better)", 0.0..high * 1.05),
    };
    let height_label = |height: &f64| match quantity {
        Quantity::Latency => format!("{}", (height.exp2() * 1e3).round() / 1e3),
        Quantity::Bandwidth => format!("{}", (height * 100.0).round() / 100.0),
    };

    let root = SVGBackend::new(path, (860, 480)).into_drawing_area();
    root.fill(&WHITE)?;
    let mut chart = ChartBuilder::on(&root)
        .caption(format!("{title} of two ranks, {}", table.place.title()), (FONT, 22))
        .margin(14)
        .margin_right(30)
        .x_label_area_size(48)
        .y_label_area_size(66)
        .build_cartesian_2d(left.floor()..right.ceil(), heights.clone())?;
    let octaves = |length: f64| (length as usize + 1).min(12);
    chart
        .configure_mesh()
        .max_light_lines(0)
        .bold_line_style(BLACK.mix(0.1))
        .label_style((FONT, 15))
        .x_labels(octaves(right.ceil() - left.floor()))
        .x_label_formatter(&size_label)
        .x_desc("message size")
        .y_labels(if quantity == Quantity::Latency {
            octaves(heights.end - heights.start)
        } else {
            10
        })
        .y_label_formatter(&height_label)
        .y_desc(axis)
        .draw()?;

    for (index, (column, points)) in lines.iter().enumerate() {
        let own = || COLOURS[column.transport as usize].to_rgba();
        let colour = if column.added { Palette99::pick(index).to_rgba() } else { own() };
        // A transport's line is thin if it also ran on a newer Open MPI.
        let newer = |other: &Column| {
            other.transport == column.transport && other.open_mpi > column.open_mpi
        };
        let style =
            colour.stroke_width(if lines.iter().any(|(other, _)| newer(other)) { 1 } else { 3 });
        chart
            .draw_series(LineSeries::new(points.iter().copied(), style))?
            .label(
                column
                    .label
                    .replace('@', if column.transport.is_foreign() { " " } else { ", Open MPI " }),
            )
            .legend(move |(x, y)| PathElement::new([(x, y), (x + 22, y)], style));
    }
    chart
        .configure_series_labels()
        .position(SeriesLabelPosition::UpperLeft)
        .label_font((FONT, 15))
        .background_style(WHITE.mix(0.85))
        .draw()?;
    Ok(root.present()?)
}
