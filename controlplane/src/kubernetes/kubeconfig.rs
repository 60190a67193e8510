//! Reads the kubeconfig that a tenant gives to `gcloudctl cluster attach`.
//!
//! Nothing in a kubeconfig may make a controller run a program, read a file or skip a check. No error may quote a
//! secret.

use std::collections::BTreeMap;

use base64::prelude::{BASE64_STANDARD, Engine};
use gpucloud_client::{is_loopback, parse_endpoint_or};
use gpucloud_common::node::host_of;
use gpucloud_common::text::{self, quoted};
use gpucloud_common::{Invalid, invalid};
use gpucloud_state::proto::ClusterCredential;
use serde::Deserialize;
use serde_json::Value;

use super::client::tls_config;

const FLATTEN: &str = "names a file; `kubectl config view --minify --flatten` puts the content in its place";
const USE_A_TOKEN: &str = "is not supported; give a client certificate, or a service account's token";
/// The keys that a cluster or a user must not set, each with the reason.
const REFUSED_KEYS: [(&str, &str); 12] = [
    ("exec", USE_A_TOKEN),
    ("auth-provider", USE_A_TOKEN),
    ("username", USE_A_TOKEN),
    ("as", USE_A_TOKEN),
    ("as-groups", USE_A_TOKEN),
    ("certificate-authority", FLATTEN),
    ("client-certificate", FLATTEN),
    ("client-key", FLATTEN),
    ("tokenFile", "names a file; put its content under `token`"),
    ("proxy-url", "is not supported, since nodes must reach the server themselves"),
    ("tls-server-name", "is not supported, since kubeadm checks the server's own address"),
    ("insecure-skip-tls-verify", "is not supported; give `certificate-authority-data`"),
];

type Fields = BTreeMap<String, Value>;

#[derive(Deserialize)]
struct Kubeconfig {
    #[serde(rename = "current-context")]
    current_context: Option<String>,
    contexts: Option<Vec<NamedEntry>>,
    clusters: Option<Vec<NamedEntry>>,
    users: Option<Vec<NamedEntry>>,
}

/// One context, cluster or user.
#[derive(Deserialize)]
struct NamedEntry {
    name: Value,
    #[serde(alias = "context", alias = "cluster", alias = "user")]
    fields: Option<Fields>,
}

/// What the cloud needs to call a cluster's API server.
#[derive(Debug, PartialEq)]
pub struct ClusterAccess {
    /// The server's `HOST:PORT`.
    pub server: String,
    /// The cluster's CA, in PEM.
    pub ca: String,
    pub credential: ClusterCredential,
}

/// Reads the context named `context`. If that is empty, it reads the current context, or else the only context.
pub fn parse(content: &str, context: &str) -> Result<ClusterAccess, Invalid> {
    // The parser's own message quotes the line, which may hold a secret.
    let kubeconfig: Kubeconfig = serde_saphyr::from_str(&text::decode(content.as_bytes())).map_err(|error| {
        let line = error.location().map_or(1, |location| location.line());
        invalid!("that is not a kubeconfig in YAML or JSON; see its line {line}")
    })?;
    let context_name = choose_context(&kubeconfig, context)?;
    let context = find_entry(kubeconfig.contexts, "context", context_name.trim())?;
    let cluster = find_entry(kubeconfig.clusters, "cluster", &as_text(context.get("cluster")))?;
    let user = find_entry(kubeconfig.users, "user", &as_text(context.get("user")))?;

    let server = read_server(&cluster)?;
    let ca = read_pem(&cluster, "certificate-authority-data")?;
    let credential = ClusterCredential {
        token: as_text(user.get("token")),
        certificate: read_pem(&user, "client-certificate-data")?,
        key: read_pem(&user, "client-key-data")?,
    };
    if let Some(missing) = find_missing_part(&ca, &credential) {
        return Err(invalid!("the kubeconfig lacks {missing}"));
    }
    tls_config(&ca, &credential).map_err(|cause| invalid!("the kubeconfig cannot be used: {cause:#}"))?;
    Ok(ClusterAccess { server, ca, credential })
}

fn choose_context(kubeconfig: &Kubeconfig, wanted: &str) -> Result<String, Invalid> {
    let only_context = match kubeconfig.contexts.as_deref() {
        Some([only]) => Some(as_text(Some(&only.name))),
        _ => None,
    };
    let candidates = [Some(wanted.to_owned()), kubeconfig.current_context.clone(), only_context];
    candidates
        .into_iter()
        .flatten()
        .find(|name| !name.is_empty())
        .ok_or_else(|| invalid!("the kubeconfig has no current context; name a context with --context"))
}

/// Reads any value as text, because YAML takes a name such as 2024 for a number.
fn as_text(value: Option<&Value>) -> String {
    match value {
        None | Some(Value::Null) => String::new(),
        Some(Value::String(text)) => text.trim().to_owned(),
        Some(other) => other.to_string(),
    }
}

/// Finds an entry by its name, and checks that it sets none of the refused keys.
fn find_entry(entries: Option<Vec<NamedEntry>>, noun: &str, name: &str) -> Result<Fields, Invalid> {
    let Some(entry) = entries.into_iter().flatten().find(|entry| as_text(Some(&entry.name)) == name) else {
        return Err(invalid!("the kubeconfig has no {noun} {}", quoted(name)));
    };
    let fields = entry.fields.unwrap_or_default();
    for (key, reason) in REFUSED_KEYS {
        let is_set = !["", "false", "[]"].contains(&as_text(fields.get(key)).as_str());
        if is_set {
            return Err(invalid!("in the kubeconfig, `{key}` of the {noun} {} {reason}", quoted(name)));
        }
    }
    Ok(fields)
}

/// Reads PEM in base64, and encodes it anew, so that nothing but PEM reaches a node. An absent key gives an empty text.
fn read_pem(fields: &Fields, key: &str) -> Result<String, Invalid> {
    let encoded = as_text(fields.get(key)).replace(char::is_whitespace, "");
    if encoded.is_empty() {
        return Ok(String::new());
    }
    let blocks = BASE64_STANDARD.decode(&encoded).ok().and_then(|bytes| pem::parse_many(bytes).ok());
    match blocks {
        Some(blocks) if !blocks.is_empty() => Ok(pem::encode_many(&blocks)),
        _ if encoded.contains("OMITTED") || encoded == "REDACTED" => {
            Err(invalid!("kubectl has left `{key}` out of the kubeconfig; add --flatten to `kubectl config view`"))
        }
        _ => Err(invalid!("in the kubeconfig, `{key}` is not PEM in base64")),
    }
}

fn read_server(cluster: &Fields) -> Result<String, Invalid> {
    let url = as_text(cluster.get("server"));
    let malformed =
        || invalid!("the kubeconfig's server is {}, and must be https://HOST:PORT, over IPv4", quoted(&url));
    if !url.starts_with("https://") {
        return Err(malformed());
    }
    let server = parse_endpoint_or(&url, 443).map_err(|_| malformed())?;
    if !host_of(&server).bytes().all(|byte| byte.is_ascii_alphanumeric() || b"-.".contains(&byte)) {
        return Err(malformed());
    }
    if is_loopback(&server) {
        return Err(invalid!(
            "the kubeconfig's server is {server}, which no node can reach; write the server's address on the \
             network there"
        ));
    }
    Ok(server)
}

fn find_missing_part(ca: &str, credential: &ClusterCredential) -> Option<&'static str> {
    let ClusterCredential { token, certificate, key } = credential;
    if ca.is_empty() {
        Some("`certificate-authority-data`")
    } else if token == "REDACTED" || !token.chars().all(|character| character.is_ascii_graphic()) {
        Some("a whole `token`")
    } else if certificate.is_empty() != key.is_empty() {
        Some("`client-certificate-data` or `client-key-data`")
    } else if token.is_empty() && key.is_empty() {
        Some("a `token` or a client certificate")
    } else {
        None
    }
}

#[cfg(test)]
mod tests {
    use super::super::authority;
    use super::*;

    fn file(cluster: &str, user: &str) -> String {
        let ca = BASE64_STANDARD.encode(authority::generate_ca().unwrap().0);
        format!(
            "current-context: 2024
contexts:
- {{name: 2024, context: {{cluster: c, user: u}}}}
- {{name: other, context: {{cluster: c, user: sso}}}}
clusters:
- name: c
  cluster: {{certificate-authority-data: {ca}, {cluster}}}
users:
- {{name: u, user: {{{user}}}}}
- {{name: sso, user: {{exec: {{command: login}}}}}}
"
        )
    }

    #[test]
    fn only_the_chosen_context_counts() {
        let plain = file("server: 'https://k8s.lab/', insecure-skip-tls-verify: false", "token: abc, exec: null");
        let access = parse(&format!("\u{feff}---\r\n{}", plain.replace('\n', "\r\n")), "").unwrap();
        assert_eq!((access.server.as_str(), access.credential.token.as_str()), ("k8s.lab:443", "abc"));
        assert!(parse(&plain, "other").unwrap_err().0.contains("`exec` of the user \"sso\" is not supported"));
    }

    #[test]
    fn a_refusal_names_its_cause_and_no_secret() {
        let server = "server: 'https://192.0.2.1:6443'";
        let token = "token: hush";
        let bomb: String = (0..30).map(|n| format!("a{}: &a{} [*a{n}, *a{n}, *a{n}]\n", n + 1, n + 1)).collect();
        for (content, cause) in [
            (file(server, "tokenFile: /etc/shadow"), "`tokenFile`"),
            (file(server, "token: hush, client-key: /etc/key"), "--flatten"),
            (file(server, "token: hush, auth-provider: {name: oidc}"), "`auth-provider`"),
            (file(server, "client-key-data: DATA+OMITTED"), "add --flatten"),
            (file(server, "token: 'hush hush'"), "a whole `token`"),
            (file(server, ""), "lacks a `token`"),
            (file(&format!("{server}, proxy-url: 'http://a'"), token), "`proxy-url`"),
            (file(&format!("{server}, insecure-skip-tls-verify: true"), token), "`insecure-skip"),
            (file("server: 'http://192.0.2.1'", token), "must be https://"),
            (file("server: 'https://a/k8s/clusters/b'", token), "must be https://"),
            (file("server: 'https://127.0.0.1:6443'", token), "no node can reach"),
            (file(server, "token: [hush"), "see its line"),
            (format!("a0: &a0 x\n{bomb}contexts: [{{name: *a30}}]"), "not a kubeconfig"),
        ] {
            let message = parse(&content, "").unwrap_err().0;
            assert!(message.contains(cause) && !message.contains("hush"), "{cause}: {message}");
        }
    }
}
