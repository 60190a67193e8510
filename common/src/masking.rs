//! Replaces secrets with `***` in output that arrives in pieces.
//!
//! The agent depends on no other crate of gpucloud and includes this file, so the file uses only the standard library.

const MASK: &[u8] = b"***";

pub struct Masker {
    secrets: Vec<Vec<u8>>,
    /// The end of the output so far, which may be the start of a secret.
    held_back: Vec<u8>,
    /// How many bytes at the start of `held_back` belong to a secret whose mask has been written.
    masked_bytes: usize,
}

impl Masker {
    pub fn new(secrets: &[String]) -> Self {
        let secrets = secrets.iter().filter(|secret| !secret.is_empty()).map(|secret| secret.clone().into_bytes());
        Self { secrets: secrets.collect(), held_back: Vec::new(), masked_bytes: 0 }
    }

    /// Takes the next piece of output, and returns what can be shown now. With `is_last`, nothing is held back.
    pub fn mask(&mut self, piece: &[u8], is_last: bool) -> Vec<u8> {
        let mut input = std::mem::take(&mut self.held_back);
        input.extend(piece);
        if self.secrets.is_empty() {
            return input;
        }
        let mut output = Vec::with_capacity(input.len());
        for (position, byte) in input.iter().enumerate() {
            let rest = &input[position..];
            let candidates = || self.secrets.iter().filter(|secret| secret[0] == *byte);
            if !is_last && candidates().any(|secret| secret.len() > rest.len() && secret.starts_with(rest)) {
                self.held_back = rest.to_vec();
                break;
            }
            // Secrets that overlap get one mask, which covers all of them.
            let length = candidates().filter(|secret| rest.starts_with(secret)).map(Vec::len).max().unwrap_or(0);
            match (self.masked_bytes, length) {
                (0, 0) => output.push(*byte),
                (0, _) => output.extend(MASK),
                _ => {}
            }
            self.masked_bytes = self.masked_bytes.max(length).saturating_sub(1);
        }
        output
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_secret_is_masked_wherever_the_output_is_cut() {
        let secrets = ["hunter2", "hunter2-long", "2-longer"].map(String::from);
        let text = b"a hunter2 b hunter2-long c hhunter2-longer d hunt";
        for size in 1..=text.len() {
            let mut masker = Masker::new(&secrets);
            let mut output: Vec<u8> = text.chunks(size).flat_map(|piece| masker.mask(piece, false)).collect();
            assert!(output.ends_with(b" d "), "what cannot be a secret is not held back");
            output.extend(masker.mask(b"", true));
            assert_eq!(String::from_utf8_lossy(&output), "a *** b *** c h*** d hunt", "pieces of {size}");
        }
    }
}
