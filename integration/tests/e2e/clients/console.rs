//! Follows a tenant through the web console in a browser, with a real VM.

use gpucloud_integration::{Browser, Cloud, Sandbox, eventually, run};
use serde_json::json;

use super::{add_member, pretend_use, text};

pub const HOME: &str = "http://127.0.0.1:7443";
pub const MARKUP: &str = r#"</pre></td><img src=x onerror="window.owned=1"><script>window.owned=1</script>"#;

pub fn sign_in(browser: &Browser, sandbox: &Sandbox, token: &str) {
    browser.open(&sandbox.ctl_as(token, "console --print-url").ok());
    assert_eq!(browser.eval("[location.href, document.title]"), json!([format!("{HOME}/"), "Overview · gpucloud"]));
}

#[track_caller]
pub fn assert_markup_is_text(browser: &Browser) {
    browser.await_text("<script>window.owned=1</script>");
    assert_eq!(
        browser.eval("[window.owned, document.querySelectorAll('main img, main script').length]"),
        json!([null, 0])
    );
}

/// Posts a form from the current page, whether or not the page offers that form. Returns the HTTP status.
fn post_form(browser: &Browser, action: &str, target: &str) -> u64 {
    let body = format!(
        "new URLSearchParams({{csrf: document.querySelector('[name=csrf]').value, target: {target:?}, card: 'none'}})"
    );
    browser
        .eval(&format!("fetch('/do/{action}?key=' + localStorage.getItem('key'), {{method: 'POST', body: {body}}}).then(it => it.status)"))
        .as_u64()
        .unwrap()
}

#[test]
fn a_tenant_launches_a_vm_and_watches_it_until_it_is_preempted_and_others_cannot_interfere() {
    let cloud = Cloud::emulated(Sandbox::enter(), "--emulate-gpus a6000x2,t4x2 --no-egress --spot-notice 30s");
    let ann = add_member(&cloud);
    let browser = Browser::start(&cloud);
    sign_in(&browser, &cloud, &ann);
    assert_eq!(browser.eval("document.cookie"), "");
    launch_by_keyboard(&browser);
    browser.await_text("\nrunning\n");
    assert_eq!(browser.eval("window.hasStayed"), true, "the page was not reloaded");
    let vm = cloud.ctl_as(&ann, "vm get train -o json").json();
    assert_eq!(json!([vm["owner"], vm["spot"], vm["gpus"][1]["model"]]), json!(["ann", true, "t4"]));
    assert!(browser.text().contains("2 × t4 emulated") && browser.text().contains("gcloudctl vm ssh train"));

    // The VM's page shows what its GPUs report, and its log shows markup as text.
    let in_guest = |script: &str| run(cloud.gcloudctl_as(&ann, "vm ssh train --").arg(script)).ok();
    in_guest(&format!("{}; printf '%s\\033[2J\\n' '{MARKUP}' | sudo tee /dev/console", pretend_use("87")));
    browser.await_text("87% · 61 °C · 240 W");
    assert!(text(&browser.eval("document.querySelector('.use').getAttribute('d')")).contains("V13H"));
    browser.keep_screenshot("real-vm");
    browser.click("Console log");
    assert_markup_is_text(&browser);
    browser.keep_screenshot("real-log");

    // The operator sees the VM among the idle VMs.
    in_guest(&pretend_use("0"));
    sign_in(&browser, &cloud, &cloud.context().token);
    browser.open(&format!("{HOME}/health?idle=1s"));
    browser.await_text("acme/train");
    check_others_cannot_interfere(&cloud, &browser, text(&vm["id"]));

    // The page counts down a spot notice, and then shows the VM as preempted.
    sign_in(&browser, &cloud, &ann);
    browser.click("train");
    cloud.ctl("vm create urgent --gpu t4x2 --vcpus 1 --memory 512M --no-wait").ok();
    browser.await_text("Save your work");
    browser.keep_screenshot("real-preempting");
    let left = || browser.eval("document.querySelector('.countdown')?.textContent");
    let first = left();
    assert!(text(&first).starts_with("0:"), "{first}");
    eventually("it counts down", || left().as_str().is_some_and(|now| now < text(&first)));
    browser.await_text("\nstopped\npreempted");
    browser.click_and_confirm("Delete");
    browser.await_text("There is no VM yet");
    assert_eq!(json!(browser.errors()), json!([]));
}

fn launch_by_keyboard(browser: &Browser) {
    browser.click("Launch a VM");
    // The keys go to the link that skips the navigation, the next card, the count, the name, the disk, and spot.
    browser.press("\t\n\t→\t2\ttrain\t\t4G\t ");
    browser.await_text("gcloudctl vm create train --gpu t4x2 --pool default --disk 4G --spot");
    assert!(browser.text().contains("It would start on"), "{}", browser.text());
    assert_eq!(browser.eval("document.activeElement.name"), "spot", "a refresh keeps the focus");
    browser.press("\n");
    browser.await_text("Console log");
    browser.eval("window.hasStayed = true");
}

fn check_others_cannot_interfere(cloud: &Cloud, browser: &Browser, id: &str) {
    let viewer = cloud.add_user("vic", "acme", "viewer");
    browser.open(&format!("{HOME}/sign-in"));
    browser.fill("Sign in", "token", &format!("{viewer}\n"));
    browser.await_text("vic, viewer");
    browser.click("train");
    assert_eq!(browser.eval("document.querySelectorAll('main form').length"), 0);
    assert_eq!(["stop-vm", "delete-vm", "launch"].map(|action| post_form(browser, action, id)), [403; 3]);

    // Another tenant's admin finds no trace of the VM on any page.
    cloud.ctl("tenant create other").ok();
    sign_in(browser, cloud, &cloud.add_user("oscar", "other", "admin"));
    assert_eq!(post_form(browser, "delete-vm", id), 404);
    let host = format!("hosts/{}", text(&cloud.list("host")[0]["name"]));
    for path in [
        "",
        "vms",
        "jobs",
        "usage",
        "access",
        "activity",
        "fleet?colour=tenant",
        &host,
        "health",
        "audit",
        &format!("vms/{id}/log"),
    ] {
        browser.open(&format!("{HOME}/{path}"));
        let page = browser.eval("document.body.innerHTML");
        assert!(["train", "acme", ">ann<"].iter().all(|word| !text(&page).contains(word)), "{path}: {page}");
    }
    browser.open(&format!("{HOME}/vms?tenant=acme"));
    browser.await_text("You have no tenant");
    assert_eq!(cloud.state("train --tenant acme"), "RUNNING");
}
