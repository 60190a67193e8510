//! Draws a replay's GPU use over time as an SVG chart. No text of the input goes into the chart, so nothing is escaped.

use super::report::Report;

/// The chart divides the time into this many columns.
const COLUMNS: usize = 400;
const COLUMN_WIDTH: f64 = WIDTH / COLUMNS as f64;

// These give the position and the size of the area that has the data.
const LEFT: f64 = 70.0;
const TOP: f64 = 40.0;
const WIDTH: f64 = 800.0;
const HEIGHT: f64 = 300.0;
const BOTTOM: f64 = TOP + HEIGHT;

const ON_DEMAND_COLOUR: &str = "#2b6cb0";
const SPOT_COLOUR: &str = "#90cdf4";
const REFUSED_COLOUR: &str = "#c53030";

/// The numbers of GPUs in one column's stretch of time.
#[derive(Clone, Copy, Default)]
struct Column {
    mean_on_demand: f64,
    mean_spot: f64,
    refused: f64,
}

fn fill_columns(report: &Report, first: u64, span: u64) -> Vec<Column> {
    let mut columns = vec![Column::default(); COLUMNS];
    let position = |time: u64| (time - first) as f64 * COLUMNS as f64 / span as f64;
    let ends = report.changes.keys().skip(1).map(|time| position(*time)).chain([COLUMNS as f64]);
    let mut on_demand = 0.0;
    let mut spot = 0.0;
    for ((time, change), end) in report.changes.iter().zip(ends) {
        let start = position(*time);
        on_demand += change.on_demand as f64;
        spot += change.spot as f64;
        columns[start as usize].refused += change.refused as f64;
        for (index, column) in columns.iter_mut().enumerate().take(end.ceil() as usize).skip(start as usize) {
            let overlap = end.min(index as f64 + 1.0) - start.max(index as f64);
            column.mean_on_demand += on_demand * overlap;
            column.mean_spot += spot * overlap;
        }
    }
    columns
}

fn x_of(column: usize) -> f64 {
    LEFT + column as f64 * COLUMN_WIDTH
}

fn y_of(gpus: f64, total_gpus: f64) -> f64 {
    BOTTOM - HEIGHT * gpus / total_gpus
}

pub fn svg(report: &Report) -> String {
    let first = report.changes.keys().next().copied().unwrap_or(0);
    let last = report.changes.keys().next_back().copied().unwrap_or(0);
    let span = last - first + 1;
    let total_gpus = report.total_gpus.max(1) as f64;
    let columns = fill_columns(report, first, span);

    // The area of all GPUs in use comes first, and the on-demand area covers its lower part.
    let mut elements = vec![
        draw_area(SPOT_COLOUR, columns.iter().map(|column| column.mean_on_demand + column.mean_spot), total_gpus),
        draw_area(ON_DEMAND_COLOUR, columns.iter().map(|column| column.mean_on_demand), total_gpus),
    ];
    for (index, column) in columns.iter().enumerate() {
        if column.refused > 0.0 {
            let x = x_of(index);
            let y = TOP - 9.0;
            elements.push(format!("<rect fill='{REFUSED_COLOUR}' x='{x}' y='{y}' width='{COLUMN_WIDTH}' height='7'/>"));
        }
    }
    elements.extend(draw_axes(report.is_timed, span, total_gpus));
    elements.extend(draw_legend());
    let body = elements.join("\n");
    format!(
        "<svg xmlns='http://www.w3.org/2000/svg' viewBox='0 0 900 390' font-family='sans-serif' font-size='13'>\n\
         <title>GPUs in use</title><rect width='900' height='390' fill='white'/>\n{body}\n</svg>\n"
    )
}

/// `heights` has a number of GPUs for each column.
fn draw_area(colour: &str, heights: impl Iterator<Item = f64>, total_gpus: f64) -> String {
    let outline: String = heights
        .enumerate()
        .map(|(index, gpus)| format!("V{:.1}H{}", y_of(gpus, total_gpus), x_of(index + 1)))
        .collect();
    format!("<path fill='{colour}' d='M{LEFT} {BOTTOM}{outline}V{BOTTOM}Z'/>")
}

fn draw_axes(is_timed: bool, span: u64, total_gpus: f64) -> Vec<String> {
    let (unit, scale) = match span {
        _ if !is_timed => ("requests", 1.0),
        ..7200 => ("seconds", 1.0),
        7200..345_600 => ("hours", 3600.0),
        _ => ("days", 86_400.0),
    };
    let decimals = if span as f64 / scale < 20.0 { 1 } else { 0 };
    let mut elements = Vec::new();
    for fraction in [0.0, 0.25, 0.5, 0.75, 1.0] {
        let gpus = total_gpus * fraction;
        let y = y_of(gpus, total_gpus);
        elements.push(format!("<path stroke='#888' stroke-opacity='.4' d='M{LEFT} {y}h{WIDTH}'/>"));
        elements.push(format!("<text x='{}' y='{}' text-anchor='end'>{gpus}</text>", LEFT - 6.0, y + 4.0));
        let time = span as f64 * fraction / scale;
        let x = LEFT + WIDTH * fraction;
        elements.push(format!("<text x='{x}' y='{}' text-anchor='middle'>{time:.decimals$}</text>", BOTTOM + 18.0));
    }
    elements.push(format!("<text x='{}' y='{}' text-anchor='middle'>{unit}</text>", LEFT + WIDTH / 2.0, BOTTOM + 38.0));
    elements.push("<text x='12' y='20'>GPUs</text>".to_owned());
    elements
}

fn draw_legend() -> [String; 3] {
    let entries = [
        ("on-demand", ON_DEMAND_COLOUR, LEFT),
        ("spot", SPOT_COLOUR, LEFT + 120.0),
        ("requests refused", REFUSED_COLOUR, LEFT + 200.0),
    ];
    entries.map(|(name, colour, left)| {
        format!(
            "<rect fill='{colour}' x='{left}' y='9' width='12' height='12'/><text x='{}' y='20'>{name}</text>",
            left + 17.0
        )
    })
}
