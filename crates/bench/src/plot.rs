//! Plots the number of running Clusters over time.

use std::{path::Path, time::Duration};

use anyhow::Result;
use plotters::prelude::*;

/// Colours that colour-blind readers can tell apart.
const COLOURS: [RGBColor; 4] =
    [RGBColor(0, 114, 178), RGBColor(110, 110, 110), RGBColor(213, 94, 0), RGBColor(230, 159, 0)];

/// Writes an SVG file. Each line has a name, and the times at which the Clusters became ready.
pub fn draw(file: &Path, lines: &[(String, &[Duration])]) -> Result<()> {
    let end = lines.iter().filter_map(|(_, times)| times.last()).max().map_or(1.0, Duration::as_secs_f64);
    let count = lines.iter().map(|(_, times)| times.len()).max().unwrap_or(1);
    let area = SVGBackend::new(file, (720, 360)).into_drawing_area();
    area.fill(&WHITE)?;
    let mut frame = ChartBuilder::on(&area);
    frame.margin(16).x_label_area_size(40).y_label_area_size(50);
    let mut chart = frame.build_cartesian_2d(0.0..end * 1.02, 0..count)?;
    let mut mesh = chart.configure_mesh();
    let font = ("sans-serif", 16);
    mesh.light_line_style(TRANSPARENT)
        .bold_line_style(BLACK.mix(0.1))
        .label_style(font)
        .x_desc("Seconds")
        .y_desc("Clusters Running");
    mesh.x_label_formatter(&|seconds| format!("{seconds:.0}")).draw()?;
    for ((name, times), colour) in lines.iter().zip(COLOURS) {
        let points = times.iter().map(Duration::as_secs_f64).zip(1..);
        let style = colour.stroke_width(2);
        let line = chart.draw_series(LineSeries::new([(0.0, 0)].into_iter().chain(points), style))?;
        line.label(name).legend(move |(x, y)| PathElement::new([(x, y), (x + 20, y)], style));
    }
    let mut legend = chart.configure_series_labels();
    legend.position(SeriesLabelPosition::LowerRight).background_style(WHITE.mix(0.8)).label_font(font).draw()?;
    Ok(area.present()?)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_plot_names_each_line() -> Result<()> {
        let file = tempfile::NamedTempFile::new()?;
        let times = Vec::from_iter((1..=300).map(Duration::from_secs));
        draw(file.path(), &[("Fast".into(), &times[..10]), ("Slow".into(), &times[..])])?;
        let drawn = std::fs::read_to_string(file.path())?;
        assert!(drawn.contains("Fast") && drawn.contains("Slow"));
        Ok(())
    }
}
