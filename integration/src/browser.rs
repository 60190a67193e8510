//! A headless Chromium, driven by WebDriver, for the tests of the web console.

use std::os::unix::process::CommandExt;
use std::process::{Command, Stdio};
use std::{env, fs};

use base64::prelude::{BASE64_STANDARD, Engine};
use rustix::process::{Pid, Signal, kill_process_group};
use serde_json::{Value, json};

use crate::{Background, Sandbox, eventually, run};

const DRIVER: &str = "http://127.0.0.1:9515";
/// This environment variable names a directory in which to keep screenshots.
const SCREENSHOTS_VARIABLE: &str = "GPUCLOUD_TEST_SCREENSHOTS";

pub struct Browser {
    session: String,
    driver: Background,
}

/// Sends a command to chromedriver, and returns the reply's value or its error message.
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
    fn send_command(&self, path: &str, body: Value) -> Value {
        post(&format!("{}{path}", self.session), body).unwrap()
    }

    fn call_devtools(&self, method: &str, params: Value) -> Value {
        self.send_command("/goog/cdp/execute", json!({"cmd": method, "params": params}))
    }

    /// Sets the window's width in pixels, and the preferred colour scheme.
    pub fn emulate(&self, width: u32, scheme: &str) {
        self.call_devtools(
            "Emulation.setDeviceMetricsOverride",
            json!({"width": width, "height": 720, "deviceScaleFactor": 1, "mobile": false}),
        );
        self.call_devtools(
            "Emulation.setEmulatedMedia",
            json!({"features": [{"name": "prefers-color-scheme", "value": scheme}]}),
        );
    }

    pub fn open(&self, url: &str) {
        self.send_command("/url", json!({"url": url}));
        // The console loads a page again if it came without its session's key.
        crate::eventually("the page has its key", || {
            let script = "return document.readyState == 'complete' && !(document.querySelector('[data-resume]') && localStorage.key('0'))";
            post(&format!("{}/execute/sync", self.session), json!({"script": script, "args": []}))
                .is_ok_and(|done| done == true)
        });
    }

    /// Reloads the page. If the page was the answer to a form, the browser sends that form again.
    pub fn reload(&self) {
        self.send_command("/refresh", json!({}));
    }

    /// Returns the value of a JavaScript expression, or of the promise that the expression gives.
    #[track_caller]
    pub fn eval(&self, expression: &str) -> Value {
        self.send_command("/execute/sync", json!({"script": format!("return {expression}"), "args": []}))
    }

    /// Returns all the text that the page shows.
    pub fn text(&self) -> String {
        let text = post(
            &format!("{}/execute/sync", self.session),
            json!({"script": "return document.body.innerText", "args": []}),
        );
        text.unwrap_or_default().as_str().unwrap_or_default().to_owned()
    }

    /// Waits until the page shows `wanted`, without reloading the page.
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
    fn find_element(&self, xpath: &str) -> String {
        let found = self.send_command("/element", json!({"using": "xpath", "value": xpath}));
        format!("/element/{}", found.as_object().unwrap().values().next().unwrap().as_str().unwrap())
    }

    /// Clicks the first link or button that has this text.
    #[track_caller]
    pub fn click(&self, text: &str) {
        self.send_command(
            &format!("{}/click", self.find_element(&format!("//*[self::a or self::button][.={text:?}]"))),
            json!({}),
        );
    }

    /// Clicks like [`click`](Self::click), and accepts the confirmation dialog that follows.
    #[track_caller]
    pub fn click_and_confirm(&self, text: &str) {
        self.click(text);
        self.send_command("/alert/accept", json!({}));
    }

    /// Types `text` into the field `name` of the form that has the button `button`.
    #[track_caller]
    pub fn fill(&self, button: &str, name: &str, text: &str) {
        let field = self.find_element(&format!("//form[.//button[.={button:?}]]//input[@name={name:?}]"));
        self.send_command(&format!("{field}/clear"), json!({}));
        self.send_command(&format!("{field}/value"), json!({"text": text}));
    }

    /// Types into whichever element has the focus. A tab, a newline and `→` stand for their keys.
    pub fn press(&self, keys: &str) {
        let keys = keys.replace('\t', "\u{e004}").replace('\n', "\u{e007}").replace('→', "\u{e014}");
        let strokes = keys.chars().flat_map(|key| ["keyDown", "keyUp"].map(|kind| json!({"type": kind, "value": key})));
        self.send_command(
            "/actions",
            json!({"actions": [{"type": "key", "id": "keyboard", "actions": Vec::from_iter(strokes)}]}),
        );
    }

    /// Returns the errors that scripts and the content security policy have logged since the last call.
    pub fn errors(&self) -> Vec<Value> {
        let entries = self.send_command("/se/log", json!({"type": "browser"}));
        entries.as_array().unwrap().iter().filter(|entry| entry["source"] != "network").cloned().collect()
    }

    /// Saves a picture of the page, if `GPUCLOUD_TEST_SCREENSHOTS` names a directory.
    pub fn keep_screenshot(&self, name: &str) {
        let Some(directory) = env::var(SCREENSHOTS_VARIABLE).ok().filter(|path| !path.is_empty()) else { return };
        let clip =
            self.eval("{x: 0, y: 0, width: innerWidth, height: Math.min(document.body.scrollHeight, 1600), scale: 1}");
        let shot = self.call_devtools("Page.captureScreenshot", json!({"captureBeyondViewport": true, "clip": clip}));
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
