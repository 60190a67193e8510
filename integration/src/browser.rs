//! A headless Chromium, driven by WebDriver.

use std::os::unix::process::CommandExt;
use std::process::{Command, Stdio};
use std::{env, fs};

use base64::prelude::{BASE64_STANDARD, Engine};
use rustix::process::{Pid, Signal, kill_process_group};
use serde_json::{Value, json};

use crate::{Background, Sandbox, eventually, run};

const DRIVER: &str = "http://127.0.0.1:9515";
/// A directory to keep screenshots in.
const SCREENSHOTS_VARIABLE: &str = "GPUCLOUD_TEST_SCREENSHOTS";

pub struct Browser {
    session: String,
    driver: Background,
}

fn post(path: &str, body: Value) -> Result<Value, String> {
    let mut curl = Command::new("curl");
    let reply = run(curl.args(["-sS", "--noproxy", "*", "-d", &body.to_string(), &format!("{DRIVER}{path}")]));
    let mut reply: Value = serde_json::from_str(&reply.stdout).map_err(|_| reply.stderr)?;
    if reply["value"]["error"].is_null() {
        Ok(reply["value"].take())
    } else {
        Err(reply["value"]["message"].to_string())
    }
}

impl Browser {
    pub fn start(sandbox: &Sandbox) -> Self {
        let mut command = sandbox.command("chromedriver");
        let driver = command.arg("--port=9515").stdout(Stdio::null()).process_group(0).spawn();
        let mut browser = Self {
            session: String::new(),
            driver: Background(driver.expect("it needs chromedriver; use `make test-clients`")),
        };
        eventually("chromedriver listens", || run(sandbox.command("curl").arg(format!("{DRIVER}/status"))).succeeded());
        let arguments = ["--headless", "--no-sandbox", "--disable-dev-shm-usage", "--disable-gpu", "--hide-scrollbars"];
        let wanted = json!({"goog:chromeOptions": {"args": arguments}, "goog:loggingPrefs": {"browser": "SEVERE"}});
        let session = post("/session", json!({"capabilities": {"alwaysMatch": wanted}})).unwrap();
        browser.session = format!("/session/{}", session["sessionId"].as_str().unwrap());
        browser.emulate(1280, "light");
        browser
    }

    #[track_caller]
    fn ask(&self, path: &str, body: Value) -> Value {
        post(&format!("{}{path}", self.session), body).unwrap()
    }

    fn devtools(&self, method: &str, params: Value) -> Value {
        self.ask("/goog/cdp/execute", json!({"cmd": method, "params": params}))
    }

    pub fn emulate(&self, width: u32, scheme: &str) {
        self.devtools(
            "Emulation.setDeviceMetricsOverride",
            json!({"width": width, "height": 720, "deviceScaleFactor": 1, "mobile": false}),
        );
        self.devtools(
            "Emulation.setEmulatedMedia",
            json!({"features": [{"name": "prefers-color-scheme", "value": scheme}]}),
        );
    }

    pub fn open(&self, url: &str) {
        self.ask("/url", json!({"url": url}));
        // The console loads a page again if it came without its session's key.
        crate::eventually("the page has its key", || {
            let script = "return document.readyState == 'complete' && !(document.querySelector('[data-resume]') && localStorage.key('0'))";
            post(&format!("{}/execute/sync", self.session), json!({"script": script, "args": []}))
                .is_ok_and(|done| done == true)
        });
    }

    /// A page that answered a form sends that form again.
    pub fn reload(&self) {
        self.ask("/refresh", json!({}));
    }

    /// The value of a JavaScript expression, or of the promise that it gives.
    #[track_caller]
    pub fn eval(&self, expression: &str) -> Value {
        self.ask("/execute/sync", json!({"script": format!("return {expression}"), "args": []}))
    }

    /// All that the page shows.
    pub fn text(&self) -> String {
        let text = post(
            &format!("{}/execute/sync", self.session),
            json!({"script": "return document.body.innerText", "args": []}),
        );
        text.unwrap_or_default().as_str().unwrap_or_default().to_owned()
    }

    /// It does not reload the page.
    #[track_caller]
    pub fn await_text(&self, wanted: &str) {
        let mut shown = String::new();
        eventually(&format!("the page shows {wanted:?}"), || {
            let now = self.text();
            if now != shown && !now.contains(wanted) {
                eprintln!("waiting for {wanted:?} in {now:?}");
            }
            shown = now;
            shown.contains(wanted)
        });
    }

    #[track_caller]
    fn element(&self, xpath: &str) -> String {
        let found = self.ask("/element", json!({"using": "xpath", "value": xpath}));
        format!("/element/{}", found.as_object().unwrap().values().next().unwrap().as_str().unwrap())
    }

    /// The first link or button with that text.
    #[track_caller]
    pub fn click(&self, text: &str) {
        self.ask(&format!("{}/click", self.element(&format!("//*[self::a or self::button][.={text:?}]"))), json!({}));
    }

    /// Likewise, and says yes to the question that it asks.
    #[track_caller]
    pub fn click_and_confirm(&self, text: &str) {
        self.click(text);
        self.ask("/alert/accept", json!({}));
    }

    /// Into the field of that name, in the form that has that button.
    #[track_caller]
    pub fn fill(&self, button: &str, name: &str, text: &str) {
        let field = self.element(&format!("//form[.//button[.={button:?}]]//input[@name={name:?}]"));
        self.ask(&format!("{field}/clear"), json!({}));
        self.ask(&format!("{field}/value"), json!({"text": text}));
    }

    /// To whatever has the focus. A tab, a newline and `→` stand for their keys.
    pub fn press(&self, keys: &str) {
        let keys = keys.replace('\t', "\u{e004}").replace('\n', "\u{e007}").replace('→', "\u{e014}");
        let strokes = keys.chars().flat_map(|key| ["keyDown", "keyUp"].map(|kind| json!({"type": kind, "value": key})));
        self.ask(
            "/actions",
            json!({"actions": [{"type": "key", "id": "keyboard", "actions": Vec::from_iter(strokes)}]}),
        );
    }

    /// What scripts and the content security policy have complained of since the last call.
    pub fn errors(&self) -> Vec<Value> {
        let entries = self.ask("/se/log", json!({"type": "browser"}));
        entries.as_array().unwrap().iter().filter(|entry| entry["source"] != "network").cloned().collect()
    }

    /// Only if somebody wants to look.
    pub fn keep_screenshot(&self, name: &str) {
        let Some(directory) = env::var(SCREENSHOTS_VARIABLE).ok().filter(|it| !it.is_empty()) else { return };
        let clip =
            self.eval("{x: 0, y: 0, width: innerWidth, height: Math.min(document.body.scrollHeight, 1600), scale: 1}");
        let shot = self.devtools("Page.captureScreenshot", json!({"captureBeyondViewport": true, "clip": clip}));
        fs::write(format!("{directory}/{name}.png"), BASE64_STANDARD.decode(shot["data"].as_str().unwrap()).unwrap())
            .unwrap();
    }
}

impl Drop for Browser {
    fn drop(&mut self) {
        run(Command::new("curl").args([
            "-sX",
            "DELETE",
            "--noproxy",
            "*",
            "-m",
            "10",
            &format!("{DRIVER}{}", self.session),
        ]))
        .succeeded();
        kill_process_group(Pid::from_child(&self.driver.0), Signal::KILL).ok();
    }
}
