//! One request of a user who has signed in. What it offers follows the user's role, but only the API enforces that.

use gpucloud_api::v1::cloud_service_client::CloudServiceClient;
use gpucloud_api::v1::user::Role;
use gpucloud_api::v1::{CloudStatus, GetStatusRequest};
use gpucloud_client::{Channel, Client, call};
use gpucloud_common::ids;
use gpucloud_common::money::format_money;
use maud::{Markup, html};
use tonic::Status;

use crate::Result;
use crate::web::{KEY_FIELD, Request, url};

pub struct Visit<'a> {
    pub request: &'a Request,
    /// It acts in the tenant of `status`.
    pub client: Client,
    pub status: CloudStatus,
    /// As the query names it, so that each tab can have its own.
    chosen_tenant: &'a str,
}

impl<'a> Visit<'a> {
    pub async fn begin(channel: Channel, request: &'a Request) -> Result<Self> {
        let client = Client::over(channel, &request.session().ok_or_else(|| Status::unauthenticated(""))?)?;
        let client = client.in_tenant(request.query.given("tenant"))?;
        let status = call!(client, CloudServiceClient.get_status, GetStatusRequest {}).await?;
        Ok(Self {
            request,
            client: client.in_tenant(Some(&status.tenant))?,
            status,
            chosen_tenant: request.query.get("tenant"),
        })
    }

    pub fn is_operator(&self) -> bool {
        self.status.role() == Role::Operator
    }

    pub fn is_admin(&self) -> bool {
        self.is_operator() || self.status.role() == Role::Admin
    }

    pub fn is_member(&self) -> bool {
        self.status.role() != Role::Viewer
    }

    pub fn may_change(&self, owner: &str) -> bool {
        self.is_admin() || (self.is_member() && owner == self.status.user)
    }

    pub fn money(&self, micros: i64) -> String {
        format_money(micros, &self.status.currency)
    }

    /// To the cent, unless that would hide it.
    pub fn rounded(&self, micros: i64) -> String {
        let step = if micros.abs() < 10_000 { 100 } else { 10_000 };
        self.money(micros.saturating_add(micros.signum() * step / 2) / step * step)
    }

    pub fn link(&self, path: &str) -> String {
        self.link_with(path, &[])
    }

    pub fn link_with(&self, path: &str, query: &[(&str, &str)]) -> String {
        url(path, &[query, &[("tenant", self.chosen_tenant), self.key()]].concat())
    }

    pub fn link_in(&self, tenant: &str, path: &str) -> String {
        url(path, &[("tenant", tenant), self.key()])
    }

    fn key(&self) -> (&str, &str) {
        (KEY_FIELD, self.request.query.get(KEY_FIELD))
    }

    /// For a form with the method GET, which drops its action's query.
    pub fn session_fields(&self) -> Markup {
        html! {
            @if !self.chosen_tenant.is_empty() { input type="hidden" name="tenant" value=(self.chosen_tenant); }
            input type="hidden" name=(KEY_FIELD) value=(self.key().1);
        }
    }

    /// The same in a terminal.
    pub fn command(&self, arguments: &str) -> String {
        let tenant =
            if self.chosen_tenant.is_empty() { String::new() } else { format!(" --tenant {}", self.status.tenant) };
        format!("gcloudctl {arguments}{tenant}")
    }

    /// The hidden fields of a form for an action.
    pub fn proof(&self) -> Markup {
        // The script sets its own. A refresh has none, so that a page that has not changed is not sent again.
        let nonce = if self.request.is_refresh() { String::new() } else { hex::encode(ids::random::<16>()) };
        html! {
            input type="hidden" name="nonce" value=(nonce);
            input type="hidden" name="csrf" value=(self.request.csrf());
            input type="hidden" name="back" value=(self.link(&self.request.path));
        }
    }

    pub fn action(&self, name: &str) -> String {
        self.link(&format!("/do/{name}"))
    }

    /// A row of fields, and a button.
    pub fn form(&self, action: &str, button: &str, fields: Markup) -> Markup {
        html! { form.row method="post" action=(self.action(action)) { (self.proof()) (fields) button { (button) } } }
    }

    pub fn button(&self, action: &str, target: &str, label: &str) -> Markup {
        self.risky_button(action, target, label, "")
    }

    /// Its id keeps a refresh from turning it into another object's button.
    pub fn risky_button(&self, action: &str, target: &str, label: &str, question: &str) -> Markup {
        let question = Some(question).filter(|it| !it.is_empty());
        html! {
            form.inline id={ (action) "-" (target) } method="post" action=(self.action(action)) data-confirm=[question] {
                (self.proof())
                input type="hidden" name="target" value=(target);
                button.risky[question.is_some()] { (label) }
            }
        }
    }
}
