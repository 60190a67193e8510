//! Tests the JSON API with curl, the docs' examples and schemathesis.

use gpucloud_client::token::Token;
use gpucloud_integration::{Cloud, Machines, Sandbox, program, run};
use serde_json::{Value, json};

use super::{HOSTS, add_member, text};

const URL: &str = "https://127.0.0.1:7443";

/// Calls a method such as "VmService/GetVm". Returns the HTTP status, and the objects of the reply.
fn post(sandbox: &Sandbox, token: &str, method: &str, body: &str, flags: &[&str]) -> (u16, Vec<Value>) {
    sandbox.write("body", body);
    let mut curl = sandbox.command("curl");
    curl.args(["-sS", "--cacert", "ca.pem", "--data-binary", "@body", "-w", "%{http_code}", "--oauth2-bearer", token]);
    let output = run(curl.args(flags).arg(format!("{URL}/gpucloud.v1.{method}"))).ok();
    let (objects, status) = output.split_at(output.len() - 3);
    (status.parse().unwrap(), objects.lines().map(|line| serde_json::from_str(line).unwrap()).collect())
}

#[test]
fn it_has_the_authorization_the_errors_and_the_paging_of_grpc() {
    let cloud = Machines::on_loopback().with_controllers("").with_simulated_hosts(HOSTS);
    // After the step-down, each call has to be forwarded to the leader.
    cloud.ctl("controller step-down").ok();
    let ann = add_member(&cloud);
    let viewer = cloud.add_user("vic", "acme", "viewer");
    cloud.write("ca.pem", cloud.ctl_as(&viewer, "ca").ok());
    let once = ["-H", "gpucloud-request-id: one"];
    for (name, flags) in [("a", &once[..]), ("a", &once), ("b", &["--http1.1"]), ("c", &["--http2"])] {
        let (status, reply) =
            post(&cloud, &ann, "VmService/CreateVm", &json!({"name": name, "gpu": "a6000x2"}).to_string(), flags);
        assert_eq!((status, text(&reply[0]["name"])), (200, name));
    }
    cloud.ctl_as(&ann, "vm wait a").ok();
    let same = cloud.ctl_as(&viewer, "vm get a -o json").json();
    assert_eq!(post(&cloud, &viewer, "VmService/GetVm", r#"{"vm": "a"}"#, &[]), (200, vec![same]));

    let page = |token: &Value| {
        let mut reply =
            post(&cloud, &ann, "VmService/ListVms", &json!({"page": {"size": 2, "token": token}}).to_string(), &[]).1;
        (reply[0]["vms"].as_array().unwrap().len(), reply[0]["next_page_token"].take())
    };
    let (first, next) = page(&Value::Null);
    assert_eq!((first, page(&next)), (2, (1, json!(""))));

    // Each kind of error has its HTTP status, its gRPC code and its cause.
    let ann = ann.as_str();
    let viewer = viewer.as_str();
    let long = " ".repeat(2 << 20);
    for (token, method, body, flags, expected, cause) in [
        ("gpc1_x", "VmService/ListVms", "", &[][..], (401, "UNAUTHENTICATED"), "token"),
        (viewer, "VmService/CreateVm", "", &[], (403, "PERMISSION_DENIED"), "viewer"),
        (ann, "VmService/ListVms", "", &["-H", "gpucloud-tenant: default"], (404, "NOT_FOUND"), "default"),
        (ann, "VmService/WatchVm", r#"{"vm": "z"}"#, &[], (404, "NOT_FOUND"), "\"z\""),
        (ann, "VmService/CreateVm", r#"{"name": "a"}"#, &[], (409, "ALREADY_EXISTS"), "exists"),
        (ann, "VmService/CreateVm", r#"{"gpu": "a6000x16"}"#, &[], (429, "RESOURCE_EXHAUSTED"), "a6000"),
        (ann, "VmService/CreateVm", r#"{"gpus": 1}"#, &[], (400, "INVALID_ARGUMENT"), "unknown field `gpus`"),
        (ann, "VmService/CreateVm", "name=a", &[], (400, "INVALID_ARGUMENT"), "not JSON"),
        (ann, "VmService/CreateVm", &long, &["--http1.1"], (400, "INVALID_ARGUMENT"), "at most 1 MiB"),
        (ann, "ImageService/Upload", "\n{", &[], (400, "INVALID_ARGUMENT"), "not JSON"),
        (ann, "VmService/DeleteVm", r#"{"vm": "a"}"#, &["-X", "GET"], (405, "INVALID_ARGUMENT"), "POST"),
        (ann, "VmService/Nothing", "", &[], (404, "UNIMPLEMENTED"), "/openapi.json"),
    ] {
        let (status, reply) = post(&cloud, token, method, body, flags);
        assert!(
            (status, text(&reply[0]["code"])) == expected && text(&reply[0]["message"]).contains(cause),
            "{method}: {status} {reply:?}"
        );
    }

    // Python sends the whole request before it reads, and this request is larger than any socket's buffers.
    let send_all = format!(
        "import http.client, ssl
api = http.client.HTTPSConnection('127.0.0.1', 7443, context=ssl.create_default_context(cafile='ca.pem'))
api.request('POST', '/gpucloud.v1.VmService/CreateVm', b' ' * (32 << 20), {{'authorization': 'Bearer {ann}'}})
print(api.getresponse().read())"
    );
    assert!(run(cloud.command(program("python3")).args(["-c", &send_all])).ok().contains("at most 1 MiB"));

    // A watch streams the VM's changes, and ends when the VM is gone.
    let watch = format!(
        "curl -sSN --cacert ca.pem --oauth2-bearer {ann} -d '{{\"vm\": \"a\"}}' {URL}/gpucloud.v1.VmService/WatchVm"
    );
    let (_curl, mut lines) =
        gpucloud_integration::Background::spawn_with_stdout(cloud.command("sh").args(["-c", &watch]));
    assert_eq!(serde_json::from_str::<Value>(&lines.next().unwrap()).unwrap()["result"]["state"], "RUNNING");
    assert_eq!(post(&cloud, ann, "VmService/DeleteVm", r#"{"vm": "a"}"#, &[]).0, 200);
    assert!(lines.all(|line| line.contains(r#""state":"DELETING""#)));

    let served = cloud.sh(&format!("curl -sS --cacert ca.pem {URL}/openapi.json"));
    assert!(served == include_str!("../../../../docs/openapi.json").trim_end());
}

#[test]
fn the_examples_in_the_docs_work() {
    let cloud = Cloud::simulated(HOSTS, "");
    let blocks = |language: &str| {
        let blocks = include_str!("../../../../docs/api.md").split("```");
        blocks.filter_map(|block| block.strip_prefix(&format!("{language}\n"))).collect::<String>()
    };
    cloud.write("example.py", blocks("python"));
    cloud.sh("mkdir bin");
    for name in ["gcloudctl", "grpcurl", "python3", "mypy", "ruff"] {
        std::os::unix::fs::symlink(program(name), cloud.path("bin").join(name)).unwrap();
    }
    cloud.sh("ruff check example.py; ruff format --diff example.py; mypy --strict example.py");
    let shown = cloud.sh(&format!("export GCLOUDCTL_TOKEN={}\n{}python3 example.py", add_member(&cloud), blocks("sh")));
    assert!(shown.ends_with("by-curl\nby-grpcurl\nby-python"), "{shown}");
    assert_eq!(cloud.json("vm list --tenant acme").as_array().unwrap().len(), 3);
}

#[test]
fn schemathesis_finds_no_server_error() {
    let cloud = Cloud::simulated("known,a6000,8,64,524288\n", "--allow-test-offers");
    let token = cloud.ctl("token create").ok();
    for command in [
        "vm create known --spot",
        "volume create known --size 1G --host known",
        "share create known",
        "cluster create known",
        "node-pool create known --cluster known",
        "pool create known",
        "user add known",
    ] {
        cloud.ctl(command).ok();
    }
    let mut known =
        json!({"gpu": "a6000", "offer": cloud.json("offer create --pool default --gpu a6000 --price 0")["id"]});
    for field in ["vm", "volume", "share", "cluster", "node_pool", "pool", "user", "host"] {
        known[field] = "known".into();
    }
    cloud.write("hooks.py", include_str!("hooks.py"));
    run(cloud.command(program("ruff")).args(["check", "hooks.py"])).ok();
    let fuzz = |flags: &str| {
        let mut command = cloud.command(program("schemathesis"));
        command.env("SCHEMATHESIS_HOOKS", "hooks").env("KNOWN", known.to_string());
        command.args([
            "run",
            &format!("{URL}/openapi.json"),
            "--tls-verify",
            "data/ca.pem",
            "--no-color",
            "--seed",
            "1",
        ]);
        command.args(["--checks", "not_a_server_error,content_type_conformance,response_schema_conformance"]);
        command.args(["--suppress-health-check", "all", "--phases", "coverage,fuzzing", "--max-examples", "20"]);
        command.args(["-H", &format!("authorization: Bearer {token}"), "-H", "gpucloud-tenant: default"]);
        run(command.args(flags.split(' '))).ok()
    };
    // These two methods would never end on a VM that exists.
    let endless = "^(WatchVm|ReadVmLog)$";
    fuzz(&format!("--include-operation-id-regex {endless}"));
    let report = fuzz(&format!("--exclude-operation-id-regex {endless}"));
    let public = gpucloud_api::json::CONVERTERS.len();
    assert!(report.contains(&format!("Tested: {}", public - 2)), "{report}");
    // schemathesis has got past the authorization and the lookups, and has not locked itself out. It has rotated the
    // keys more often than a client that was away can follow, so its secret needs the present CA's pin.
    let secret = token.parse::<Token>().unwrap().secret;
    let token = Token { secret, ..cloud.context().token.parse().unwrap() }.reveal();
    assert!(
        cloud
            .ctl_as(&token, "events -o json")
            .json()
            .as_array()
            .unwrap()
            .iter()
            .any(|event| event["action"] == "vm.stop")
    );
}
