//! Parses and generates SSH keys in OpenSSH's formats.

use ring::signature::{Ed25519KeyPair, KeyPair as _};
use ssh_key::private::{Ed25519Keypair, Ed25519PrivateKey};
use ssh_key::public::{Ed25519PublicKey, KeyData};
use ssh_key::{Algorithm, HashAlg, LineEnding, PrivateKey};

use crate::{Invalid, ids, invalid, text};

const MAX_KEY_BYTES: usize = 4096;

#[derive(Debug, Clone, PartialEq, Eq)]
pub struct PublicKey {
    /// The key as `ALGORITHM BASE64`. It is encoded anew, so it cannot smuggle options or lines into authorized_keys.
    pub line: String,
    pub fingerprint: String,
}

/// Parses a `.pub` or authorized_keys file. Errors never quote the file, because it may hold a secret.
pub fn parse_public_keys(content: &str) -> Result<Vec<PublicKey>, Invalid> {
    let content = text::decode(content.as_bytes());
    if content.contains("PRIVATE KEY") || content.contains("PuTTY-User-Key-File") {
        return Err(invalid!(
            "this is a private key, which must stay secret; give the public key, usually the same path with .pub"
        ));
    }
    if content.contains("BEGIN SSH2 PUBLIC KEY") {
        return Err(invalid!("this public key is in RFC 4716 form; convert it with `ssh-keygen -i -f FILE`"));
    }
    let lines = content.lines().map(str::trim).zip(1..).filter(|(line, _)| !line.is_empty() && !line.starts_with('#'));
    let keys: Vec<_> = lines
        .map(|(line, number)| parse_line(line).ok_or_else(|| invalid!("line {number} {}", explain_bad_line(line))))
        .collect::<Result<_, _>>()?;
    if keys.is_empty() {
        return Err(invalid!("there is no SSH public key in it; give a file such as ~/.ssh/id_ed25519.pub"));
    }
    Ok(keys)
}

fn explain_bad_line(line: &str) -> &'static str {
    let words: Vec<_> = line.split_whitespace().collect();
    if words.iter().any(|word| word.ends_with("-cert-v01@openssh.com")) {
        "is an SSH certificate; give its public key, usually the same path without -cert"
    } else if words.first() == Some(&"ssh-dss") {
        "is a DSA key, which OpenSSH no longer accepts; make a new key with `ssh-keygen -t ed25519`"
    } else if words.windows(2).skip(1).any(|pair| parse_line(&pair.join(" ")).is_some()) {
        "has options or host names before its key, which cannot be honoured; remove them if the key may log in \
         without restrictions"
    } else {
        "is not an SSH public key: expected \"ssh-ed25519 AAAA...\" on one line (RSA, ECDSA and security keys work too)"
    }
}

fn parse_line(line: &str) -> Option<PublicKey> {
    let bare = line.split_whitespace().take(2).collect::<Vec<_>>().join(" ");
    if bare.len() > MAX_KEY_BYTES {
        return None;
    }
    let key = ssh_key::PublicKey::from_openssh(&bare).ok()?;
    if matches!(key.algorithm(), Algorithm::Dsa | Algorithm::Other(_)) {
        return None;
    }
    Some(describe(key.key_data()))
}

fn describe(key: &KeyData) -> PublicKey {
    let line = ssh_key::PublicKey::from(key.clone()).to_openssh().expect("a parsed key can be encoded");
    PublicKey { line, fingerprint: key.fingerprint(HashAlg::Sha256).to_string() }
}

/// Returns the content of a new Ed25519 private key file.
pub fn generate_private_key() -> String {
    let seed = ids::random::<32>();
    let pair = Ed25519KeyPair::from_seed_unchecked(&seed).expect("any 32 bytes are a seed");
    let public = Ed25519PublicKey::try_from(pair.public_key().as_ref()).expect("an Ed25519 public key has 32 bytes");
    let key = PrivateKey::from(Ed25519Keypair { public, private: Ed25519PrivateKey::from_bytes(&seed) });
    key.to_openssh(LineEnding::LF).expect("an Ed25519 key can be encoded").to_string()
}

pub fn public_half(private_key: &str) -> Result<PublicKey, Invalid> {
    let key = PrivateKey::from_openssh(private_key).map_err(|error| invalid!("not an OpenSSH private key: {error}"))?;
    Ok(describe(key.public_key().key_data()))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_public_key_survives_any_editor() {
        let key = public_half(&generate_private_key()).unwrap();
        let saved = format!("\u{feff}# mine\r\n\r\n  {} me@laptop \r\n", key.line.replace(' ', " \t"));
        assert_eq!(parse_public_keys(&saved), Ok(vec![key]));
    }

    #[test]
    fn refuses_private_keys_options_and_nothing() {
        let private = generate_private_key();
        assert!(parse_public_keys(&private).unwrap_err().0.contains("private key"));
        let with_option = format!("command=\"id\" {}", public_half(&private).unwrap().line);
        assert!(parse_public_keys(&with_option).unwrap_err().0.contains("line 1 has options"));
        assert!(parse_public_keys("ssh-ed25519-cert-v01@openssh.com AAAA").unwrap_err().0.contains("certificate"));
        assert!(parse_public_keys("\nssh-dss AAAA").unwrap_err().0.contains("line 2 is a DSA key"));
        assert!(parse_public_keys("\n").is_err());
    }
}
