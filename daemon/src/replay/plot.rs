//! A replay as a picture. No text of the input goes into it.

use std::fmt::Write;

use super::report::Report;

const COLUMNS: u64 = 400;
/// Of the area that has the data.
const LEFT: f64 = 70.0;
const TOP: f64 = 40.0;
const WIDTH: f64 = 800.0;
const HEIGHT: f64 = 300.0;
const SERIES: [(&str, &str); 3] = [("on-demand", "#2b6cb0"), ("spot", "#90cdf4"), ("requests refused", "#c53030")];

/// For each column, the mean on-demand and spot GPUs in use, and the GPUs refused.
fn columns(report: &Report, first: u64, span: u64) -> Vec<[f64; 3]> {
    let (mut columns, mut level) = (vec![[0.0; 3]; COLUMNS as usize], [0.0; 2]);
    let place = |time: u64| (time - first) as f64 * COLUMNS as f64 / span as f64;
    let ends = report.steps.keys().skip(1).map(|time| place(*time)).chain([COLUMNS as f64]);
    for ((time, [on_demand, spot, refused]), end) in report.steps.iter().zip(ends) {
        let start = place(*time);
        level = [level[0] + *on_demand as f64, level[1] + *spot as f64];
        columns[start as usize][2] += *refused as f64;
        for (column, values) in columns.iter_mut().enumerate().take(end.ceil() as usize).skip(start as usize) {
            let overlap = end.min(column as f64 + 1.0) - start.max(column as f64);
            (values[0], values[1]) = (values[0] + level[0] * overlap, values[1] + level[1] * overlap);
        }
    }
    columns
}

pub fn svg(report: &Report) -> String {
    let [first, last] =
        [report.steps.keys().next(), report.steps.keys().next_back()].map(|time| time.copied().unwrap_or(0));
    let (span, total, bottom) = (last - first + 1, report.total_gpus.max(1) as f64, TOP + HEIGHT);
    let (columns, step) = (columns(report, first, span), WIDTH / COLUMNS as f64);
    let (x, y) = (|column: usize| LEFT + column as f64 * step, |gpus: f64| bottom - HEIGHT * gpus / total);
    let mut body = String::new();
    let mut add = |element: String| writeln!(body, "{element}").expect("a string takes any text");

    for (series, height) in [(1, (|it| it[0] + it[1]) as fn(&[f64; 3]) -> f64), (0, |it| it[0])] {
        let tops = columns.iter().enumerate().map(|(column, it)| format!("V{:.1}H{}", y(height(it)), x(column + 1)));
        add(format!("<path fill='{}' d='M{LEFT} {bottom}{}V{bottom}Z'/>", SERIES[series].1, tops.collect::<String>()));
    }
    for (column, _) in columns.iter().enumerate().filter(|(_, it)| it[2] > 0.0) {
        add(format!("<rect fill='{}' x='{}' y='{}' width='{step}' height='7'/>", SERIES[2].1, x(column), TOP - 9.0));
    }
    let (unit, scale) = match span {
        _ if !report.is_timed => ("requests", 1.0),
        ..7200 => ("seconds", 1.0),
        7200..345_600 => ("hours", 3600.0),
        _ => ("days", 86_400.0),
    };
    for share in [0.0, 0.25, 0.5, 0.75, 1.0] {
        let (level, across, time) = (y(total * share), LEFT + WIDTH * share, span as f64 * share / scale);
        add(format!("<path stroke='#888' stroke-opacity='.4' d='M{LEFT} {level}h{WIDTH}'/>"));
        add(format!("<text x='{}' y='{}' text-anchor='end'>{}</text>", LEFT - 6.0, level + 4.0, total * share));
        let decimals = usize::from(span as f64 / scale < 20.0);
        add(format!("<text x='{across}' y='{}' text-anchor='middle'>{time:.decimals$}</text>", bottom + 18.0));
    }
    add(format!("<text x='{}' y='{}' text-anchor='middle'>{unit}</text>", LEFT + WIDTH / 2.0, bottom + 38.0));
    add("<text x='12' y='20'>GPUs</text>".to_owned());
    for ((name, colour), left) in SERIES.into_iter().zip([LEFT, LEFT + 120.0, LEFT + 200.0]) {
        add(format!(
            "<rect fill='{colour}' x='{left}' y='9' width='12' height='12'/><text x='{}' y='20'>{name}</text>",
            left + 17.0
        ));
    }
    format!(
        "<svg xmlns='http://www.w3.org/2000/svg' viewBox='0 0 900 390' font-family='sans-serif' font-size='13'>\n\
         <title>GPUs in use</title><rect width='900' height='390' fill='white'/>\n{body}</svg>\n"
    )
}
