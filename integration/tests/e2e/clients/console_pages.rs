//! Tests every page of the console and its forms in a browser, on simulated hosts.

use gpucloud_integration::{Browser, Machines, eventually, run};
use serde_json::json;

use super::console::{HOME, MARKUP, assert_markup_is_text, sign_in};
use super::{add_member, make_ssh_key, text};

const PAGES: &str = "/ /launch /vms /jobs /clusters /storage /usage /access /activity /webhooks /provider /fleet /health /power /quotas /audit";
const HEADER: &str = "name,gpu_model,gpus,vcpus,memory_mib\n";

/// Checks each page in a narrow, dark window and in a wide, light window.
fn check_pages(browser: &Browser, paths: &str, query: &str, label: &str) {
    for (width, scheme, background) in [(375, "dark", "rgb(17, 20, 24)"), (1280, "light", "rgb(245, 246, 248)")] {
        browser.emulate(width, scheme);
        for path in paths.split(' ') {
            browser.open(&format!("{HOME}{path}{query}"));
            let seen = browser.eval(
                "[document.getElementById('problem').textContent, document.documentElement.scrollWidth,
                  getComputedStyle(document.body).backgroundColor,
                  [...document.querySelectorAll('input:not([type=hidden]), select')].filter(it => !it.labels.length && !it.ariaLabel).length,
                  [...document.querySelectorAll('.empty')].filter(it => !it.innerText).length]",
            );
            assert_eq!(seen, json!(["", width, background, 0, 0]), "{path} at {width}");
            browser.keep_screenshot(&format!("{label}-{scheme}{}", path.replace(['/', '?'], "-")));
        }
    }
    assert_eq!(json!(browser.errors()), json!([]));
}

/// Fills the cloud with hosts, tenants and workloads. Returns the tokens of a member of `acme`, and of an admin of the
/// provider `lab`.
fn populate(cloud: &mut Machines) -> [String; 2] {
    let row = |number: usize| {
        format!("gpu-{number:02},{},96,786432\n", ["h100-sxm5-80gb,8", "a6000,8", "l40s,4"][number / 8])
    };
    cloud.write("hosts.csv", HEADER.to_owned() + &String::from_iter((0..24).map(row)));
    cloud.start("fleet", &format!("host --simulate hosts.csv --join {}", cloud.join_token("host")));
    let ann = add_member(cloud);
    for tenant in ["lab", "speech", "vision"] {
        cloud.ctl(&format!("tenant create {tenant}")).ok();
    }
    let lee = cloud.add_user("lee", "lab", "admin");
    cloud.ctl_as(&lee, "pool create garage --public --tariff 0.30").ok();
    cloud.write("rig.csv", HEADER.to_owned() + "rig,rtx4090,4,32,131072\n");
    let join = cloud.ctl_as(&lee, "join-token create --role host --pool garage").ok();
    cloud.start("rig", &format!("host --simulate rig.csv --join {join}"));
    for command in [
        "credit add 250 --tenant acme",
        "offer create --pool garage --gpu rtx4090 --price 0.40 --spot-floor 0.15 --tenant lab",
        "quota set --tenant acme --gpus 24 --disk 20T",
        "circuit set rack-1 --limit 14kW",
        "host update gpu-00 --circuit rack-1 --power-limit 7kW",
        "vm create asr --gpu h100x8 --count 3 --tenant speech",
        "vm create sweep --gpu a6000x2 --count 9 --spot --tenant speech",
        "vm create detect --gpu l40sx1 --count 13 --tenant vision",
        "vm create segment --gpu a6000x4 --count 5 --tenant vision",
        "vm create tune --gpu h100x2 --count 5 --spot --tenant vision",
        "host cordon gpu-23",
    ] {
        cloud.ctl(command).ok();
    }
    for command in [
        "share create datasets --size 500G",
        "volume create checkpoints --size 200G",
        "vm create train --gpu h100x8 --share datasets:/data --volume checkpoints",
        "vm create rented --gpu rtx4090x2 --pool garage",
        "vm create notebook --gpu a6000 --spot",
        "vm create waiting --gpu h100x8 --count 2 --queue --no-wait",
        "cluster create ml",
        "node-pool create spot --cluster ml --gpu a6000x2 --spot --max 4",
        "job run --name eval --gpu l40s --detach -- python eval.py --split test",
    ] {
        cloud.ctl_as(&ann, command).ok();
    }
    [ann, lee]
}

#[test]
fn every_page_fits_a_phone_in_light_and_dark_and_every_form_works() {
    let mut cloud = Machines::on_loopback();
    cloud.start("c1", "controller --allow-test-offers");
    let browser = Browser::start(&cloud);
    let operator = cloud.context().token;
    check_pages(&browser, "/sign-in", "", "empty");
    sign_in(&browser, &cloud, &operator);
    check_pages(&browser, PAGES, "", "empty");

    let [ann, lee] = populate(&mut cloud);
    let gpu = cloud.json("host get gpu-15")["gpus"][7]["address"].take();
    cloud.ctl(&format!("gpu quarantine gpu-15/{} --reason overheats", text(&gpu))).ok();
    check_pages(&browser, &format!("{PAGES} /vms/train /jobs/eval /hosts/gpu-15"), "?tenant=acme", "full");
    check_pages(&browser, "/fleet?colour=tenant", "", "full");
    check_operator_pages(&cloud, &browser);
    sign_in(&browser, &cloud, &lee);
    check_pages(&browser, "/provider", "", "provider");
    check_provider_pages(&cloud, &browser, &lee);
    sign_in(&browser, &cloud, &ann);
    check_member_pages(&cloud, &browser, &ann);

    // A page says when it is out of date, and catches up when the controller returns.
    cloud.kill("c1");
    browser.await_text("This page is out of date");
    cloud.start("c1", "controller");
    eventually("it has caught up", || !browser.text().contains("out of date"));
    browser.eval("document.querySelector('details').open = true");
    browser.click("Sign out");
    browser.await_text("Or paste a token");
    assert!(!cloud.ctl_as(&ann, "token list").ok().contains("console"));
}

fn check_operator_pages(cloud: &Machines, browser: &Browser) {
    let tiles = |selector: &str| browser.eval(&format!("document.querySelectorAll('.fleet {selector}').length"));
    assert_eq!(
        json!([tiles("i"), tiles(".free"), tiles("[title*=\"acme/train\"]")]),
        json!([164, cloud.free_gpus(), 8])
    );
    assert!(browser.text().contains("vision\n43") && browser.text().contains("simulated"), "{}", browser.text());
    browser.press("\t\n\tquarantined");
    browser.await_text("8 GPUs on 1 host");

    // The operator releases a card, and markup in a reason or a URL shows as text.
    browser.open(&format!("{HOME}/health"));
    browser.click("Release");
    eventually("it is released", || !browser.text().contains("overheats"));
    let gpu = format!("gpu-01/{}", text(&cloud.json("host get gpu-01")["gpus"][0]["address"]));
    run(cloud.gcloudctl(&format!("gpu quarantine {gpu} --reason")).arg(MARKUP)).ok();
    assert_markup_is_text(browser);
    browser.open(&format!("{HOME}/audit"));
    assert_markup_is_text(browser);
    run(cloud.gcloudctl("host update gpu-01 --label").arg(format!("a={MARKUP}"))).fails(2, "is not a label");
    browser.open(&format!("{HOME}/launch?name={MARKUP}&card={MARKUP}"));
    assert_markup_is_text(browser);

    browser.open(&format!("{HOME}/hosts/gpu-23"));
    browser.click("Uncordon");
    browser.await_text("\nready\n");
    browser.click("Quotas");
    check_quota_form(cloud, browser);
}

fn check_quota_form(cloud: &Machines, browser: &Browser) {
    let chosen = || browser.eval("document.querySelector('main select').value");
    browser.eval("document.querySelector('main select').value = 'acme'");
    cloud.ctl("tenant create aardvark").ok();
    browser.await_text("aardvark");
    assert_eq!(chosen(), "acme", "a refresh has changed the choice");
    browser.fill("Set the quota", "gpus", "99\n");
    browser.await_text("of 99");
    assert!(browser.text().contains("of 20T"), "a limit that was left empty has been lifted");

    // A form whose chosen tenant has been deleted is refused.
    eventually("the form is empty again", || chosen() == "aardvark");
    cloud.ctl("tenant delete aardvark -y").ok();
    eventually("the choice has gone", || chosen() == "");
    browser.fill("Set the quota", "gpus", "1\n");
    browser.await_text("no longer there");
}

fn check_provider_pages(cloud: &Machines, browser: &Browser, lee: &str) {
    assert!(browser.text().contains("2 × rtx4090") && !browser.text().contains("acme"), "{}", browser.text());
    browser.click_and_confirm("Withdraw");
    browser.await_text("Nothing is on offer");
    browser.fill("Offer", "gpu", "RTX 4090");
    browser.fill("Offer", "price", "cheap\n");
    browser.await_text("is not an amount");
    browser.fill("Offer", "price", "0,55\n");
    browser.await_text("0.55 USD");

    // The admin adds and removes a member, and a reload does not make a second token.
    browser.click("Access");
    browser.fill("Add a member", "name", "max\n");
    browser.await_text("Change the role");
    browser.fill("Create a token", "note", &format!("{MARKUP}\n"));
    browser.await_text("It is not shown again");
    let token = browser.eval("document.querySelector('main code').textContent");
    assert_eq!(cloud.ctl_as(text(&token), "status -o json").json()["user"], "lee");
    browser.reload();
    assert_eq!(browser.eval("document.querySelector('main code').textContent"), token, "a reload made a second token");
    browser.click("Done");
    assert_markup_is_text(browser);
    browser.click_and_confirm("Remove");
    eventually("max has gone", || cloud.ctl_as(lee, "user list -o json").json().as_array().unwrap().len() == 1);

    browser.click("Webhooks");
    browser.fill("Add a webhook", "name", "on-call");
    browser.fill("Add a webhook", "url", "https://hooks.example/x\n");
    browser.await_text("whsec_");
    browser.click("Done");
    browser.click("Test");
    browser.await_text("Nothing arrived at https://hooks.example");
}

fn check_member_pages(cloud: &Machines, browser: &Browser, ann: &str) {
    browser.click("Launch");
    browser.eval("document.querySelector('[id^=rtx4090-garage]').click()");
    browser.fill("Launch", "name", "second");
    browser.await_text("gcloudctl vm create second --gpu rtx4090x1 --pool garage --max-price 0.55");
    let shown = browser.eval("document.querySelector('main code').textContent");
    cloud.ctl_as(ann, &text(&shown).replace("gcloudctl", "").replace("second", "third")).ok();
    browser.press("\n");
    browser.await_text("0.55 USD an hour\nAddress");
    browser.open(&format!("{HOME}/vms/third"));
    browser.await_text("0.55 USD an hour");
    browser.click_and_confirm("Stop");
    browser.await_text("stopped on request");
    browser.click("Start");
    browser.await_text("\nrunning\n");

    browser.click("Storage");
    browser.fill("Create a volume", "name", "scratch");
    browser.fill("Create a volume", "size", "5 GB\n");
    browser.await_text("To the VM");
    browser.fill("Attach", "vm", "third\n");
    browser.await_text("/mnt/scratch");
    browser.fill("Create a share", "name", "models");
    browser.fill("Create a share", "size", "7G\n");
    browser.await_text("7G");

    make_ssh_key(cloud);
    browser.click("Access");
    browser.fill("Add a key", "key", &cloud.read(".ssh/id_ed25519.pub"));
    browser.await_text("SHA256:");
    browser.click("Jobs and queue");
    browser.click_and_confirm("Cancel");
    browser.await_text("cancelled");
}
