//! Parses a GPU request, such as `a6000x4`, `4xa6000`, `A6000:4`, `gpu_4x_a6000`, `gpu:a100:2`, `a100|h100` or `any`.

use std::fmt;

use gpucloud_common::text::quoted;
use gpucloud_common::units::format_mib;
use gpucloud_common::{Invalid, invalid};

use super::Catalogue;
use super::catalogue::MAX_REQUEST_BYTES;
use crate::v1::{GpuModel, GpuRequest};

pub const MAX_GPUS_PER_VM: u32 = 16;

/// Parses the value of `--gpu`, together with those of `--gpu-count` and `--min-vram`.
pub fn parse_request(
    catalogue: &Catalogue,
    text: &str,
    count: Option<u32>,
    min_vram_mib: Option<u32>,
) -> Result<GpuRequest, Invalid> {
    if text.len() > MAX_REQUEST_BYTES {
        return Err(invalid!("a GPU request can be at most {MAX_REQUEST_BYTES} characters long"));
    }
    if text.trim().is_empty() || text.trim().eq_ignore_ascii_case("none") {
        if count.is_some() || min_vram_mib.is_some() {
            return Err(invalid!("--gpu-count and --min-vram need a model: add --gpu MODEL or --gpu any"));
        }
        return Ok(GpuRequest::default());
    }

    let mut counts: Vec<u32> = count.into_iter().collect();
    let mut models = Vec::new();
    for alternative in text.split('|') {
        // The selector is `None` for "any".
        let resolve = |name: &str| if name == "any" { Some(None) } else { catalogue.selector(name).map(Some) };
        let (selector, count) =
            split_count(alternative, resolve).map_err(|name| catalogue.unknown_model_error(&name))?;
        models.push(selector);
        counts.extend(count);
    }
    let count = counts.first().copied().unwrap_or(1);
    if let Some(other) = counts.iter().find(|other| **other != count) {
        return Err(invalid!("the request asks for both {count} and {other} GPUs; give one count"));
    }
    if !(1..=MAX_GPUS_PER_VM).contains(&count) {
        return Err(invalid!("a VM can have 1 to {MAX_GPUS_PER_VM} GPUs; for a CPU-only VM use --gpu none"));
    }
    // "any" among the alternatives admits every model.
    let mut models = models.into_iter().collect::<Option<Vec<_>>>().unwrap_or_default();
    models.sort();
    models.dedup();
    Ok(GpuRequest { models, count, min_vram_mib: min_vram_mib.unwrap_or(0) })
}

/// Parses one model and its count, as `--emulate-gpus` takes them.
pub fn parse_counted(catalogue: &Catalogue, text: &str) -> Result<(GpuModel, u32), Invalid> {
    match split_count(text, |name| catalogue.emulated_model(name))
        .map_err(|name| catalogue.unknown_model_error(&name))?
    {
        (_, Some(0)) => Err(invalid!("{} asks for no GPU; give a count of 1 or more", quoted(text))),
        (model, count) => Ok((model, count.unwrap_or(1))),
    }
}

/// Tries each way to read `text` as a model and a count, and returns the first whose model exists.
///
/// Only the catalogue can tell `rtx4090` from "rt" times 4,090. The error is the part that looks most like a model.
fn split_count<T>(text: &str, resolve: impl Fn(&str) -> Option<T>) -> Result<(T, Option<u32>), String> {
    const SEPARATORS: [char; 4] = ['-', '_', '.', ' '];
    let lower = text.trim().to_lowercase().replace('×', "x");
    let lower = match lower.strip_prefix("gpu:") {
        // Slurm writes `gpu:a100:2`, and `gpu:2` for two of any model.
        Some(count) if count.parse::<u8>().is_ok() => format!("any:{count}"),
        Some(model_and_count) => model_and_count.to_owned(),
        None => lower,
    };
    let text = lower.strip_prefix("gpu").and_then(|rest| rest.strip_prefix(SEPARATORS)).unwrap_or(&lower);
    let candidate = |model: &str, count: &str| {
        let digits = count.trim();
        if digits.is_empty() || !digits.bytes().all(|byte| byte.is_ascii_digit()) {
            return None;
        }
        Some((model.trim_matches(SEPARATORS).to_owned(), Some(digits.parse().unwrap_or(u32::MAX))))
    };
    let candidates = [
        Some((lower.clone(), None)),
        text.rsplit_once([':', 'x']).and_then(|(model, count)| candidate(model, count)),
        text.split_once('x').and_then(|(count, model)| candidate(model, count)),
    ];
    let candidates = candidates.into_iter().flatten();
    let found = candidates.clone().find_map(|(model, count)| Some((resolve(&model)?, count)));
    found.ok_or_else(|| {
        let plausible = candidates.filter(|(_, count)| count.is_none_or(|count| count < 100));
        plausible.map(|(model, _)| model).next_back().unwrap_or_default()
    })
}

impl GpuRequest {
    pub fn accepts(&self, model: &GpuModel) -> bool {
        model.vram_mib >= self.min_vram_mib
            && (self.models.is_empty() || self.models.iter().any(|selector| model.matches(selector)))
    }

    pub fn alternatives(&self) -> String {
        if self.models.is_empty() { "any".to_owned() } else { self.models.join("|") }
    }

    /// Returns the request without its minimum memory, in a form that parses again.
    pub fn spec(&self) -> String {
        if self.count == 0 { "none".to_owned() } else { format!("{}x{}", self.alternatives(), self.count) }
    }
}

impl fmt::Display for GpuRequest {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        formatter.write_str(&self.spec())?;
        match self.min_vram_mib {
            0 => Ok(()),
            mib => write!(formatter, " (at least {} each)", format_mib(mib)),
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn parse(text: &str, count: Option<u32>) -> Result<String, String> {
        parse_request(&Catalogue::builtin(), text, count, None).map(|request| request.spec()).map_err(|error| error.0)
    }

    #[test]
    fn every_spelling_has_one_canonical_form() {
        let four = ["a6000x4", "A6000x4", "A6000:4", "4xa6000", "rtx-a6000x4", "gpu_4x_a6000", "gpu.4x.a6000"];
        let others = [
            (" 4 x NVIDIA RTX A6000\r", "a6000x4"),
            ("a6000", "a6000x1"),
            ("rtx4090", "rtx4090x1"),
            ("2x4090", "rtx4090x2"),
            ("4090x2", "rtx4090x2"),
            ("GeForce RTX 4070 Ti", "rtx4070tix1"),
            ("mi300x", "mi300xx1"),
            ("8xmi300x", "mi300xx8"),
            ("rx7900xtxx2", "rx7900xtxx2"),
            ("gpu_8x_a100_80gb_sxm4", "a100-80gb-sxm4x8"),
            ("gpu_8x_b200_sxm6", "b200-sxm6x8"),
            ("h100|a100:2", "a100|h100x2"),
            ("t4|anyx2", "anyx2"),
            ("gpu:a100:2", "a100x2"),
            ("gpu:a100", "a100x1"),
            ("RTX 4090 GDDR6X:2", "rtx4090x2"),
            ("gpu:2", "anyx2"),
            ("8 x NVIDIA H100 80GB HBM3", "h100-80gb-hbm3x8"),
            ("NVIDIA RTX 6000 Ada Generation:2", "rtx6000adax2"),
            ("Radeon RX 7900 XT x 2", "rx7900xtx2"),
            ("None", "none"),
        ];
        for (text, canonical) in four.map(|text| (text, "a6000x4")).into_iter().chain(others) {
            assert_eq!(parse(text, None).as_deref(), Ok(canonical), "{text}");
            assert_eq!(parse(canonical, None).as_deref(), Ok(canonical));
        }
        assert_eq!(parse("a100|h100", Some(2)).as_deref(), Ok("a100|h100x2"));
    }

    #[test]
    fn every_model_can_be_asked_for_by_name() {
        let catalogue = Catalogue::builtin();
        for model in catalogue.models() {
            let request = parse_request(&catalogue, &format!("{}x2", model.name), None, None).unwrap();
            assert!(request.count == 2 && request.accepts(model), "{}", model.name);
        }
    }

    #[test]
    fn a_bad_request_names_its_cause() {
        for (text, count, cause) in [
            ("a600x4", None, "\"a600\"; the nearest names are a6000"),
            ("rtx4091", None, "\"rtx4091\"; the nearest names are rtx4090"),
            ("a6000x0", None, "1 to 16"),
            ("a6000x99999999999999999999", None, "1 to 16"),
            ("a6000x-1", None, "unknown GPU model"),
            ("a100|", None, "unknown GPU model"),
            ("a6000x4", Some(2), "both 2 and 4"),
            ("", Some(2), "need a model"),
        ] {
            let error = parse(text, count).unwrap_err();
            assert!(error.contains(cause), "{text}: {error}");
        }
    }
}
