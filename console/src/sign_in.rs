//! Trades a link or a token for a session, so that the cookie never holds anything that lasts.

use gpucloud_api::v1::CreateSessionRequest;
use gpucloud_api::v1::token_service_client::TokenServiceClient;
use gpucloud_client::{Channel, Client, call};
use http::StatusCode;
use maud::html;
use tonic::Code;

use crate::web::{KEY_FIELD, Request, Response, split_session, url};
use crate::{frame, parts};

pub const PATH: &str = "/sign-in";

pub fn form(request: &Request, problem: &str) -> Response {
    let tenant = request.query.get("tenant");
    let back = if request.is_post || request.query.given("code").is_some() || request.path == PATH {
        "/"
    } else {
        &request.path
    };
    Response::html(frame::alone(
        "Sign in",
        problem,
        html! {
            // The script has the key of a session whose address was typed or reloaded.
            @let can_resume = request.cookie().is_some() && request.session().is_none() && back == request.path;
            p data-resume[can_resume] { "Run this in a terminal, and it signs you in:" }
            (parts::command("gcloudctl console"))
            form.stack method="post" action=(PATH) data-plain {
                input type="hidden" name="back" value=(url(back, &[("tenant", tenant)]));
                label { "Or paste a token" input type="password" name="token" required autocomplete="off" placeholder="gpc1_…"; }
                button.primary { "Sign in" }
            }
        },
    ))
}

async fn enter(channel: Channel, request: &Request, token: &str, back: &str) -> Response {
    let made = async {
        let client = Client::over(channel, token)?;
        call!(client, TokenServiceClient.create_session, CreateSessionRequest { as_link: false }).await
    };
    match made.await {
        Ok(session) => {
            let (cookie, key) = split_session(&session.token);
            let separator = if back.contains('?') { '&' } else { '?' };
            let back = if back.starts_with('/') { back } else { "/" };
            Response::redirect(&format!("{back}{separator}{KEY_FIELD}={key}")).with_session(request, Some(cookie))
        }
        Err(refusal) if refusal.code() == Code::Unauthenticated && !request.is_post => {
            form(request, "This link has been used, or is more than five minutes old.").with(StatusCode::UNAUTHORIZED)
        }
        Err(refusal) => form(request, refusal.message()).with(StatusCode::UNAUTHORIZED),
    }
}

pub async fn by_link(channel: Channel, request: &Request) -> Response {
    let (code, back) = (request.query.get("code"), url("/", &[("tenant", request.query.get("tenant"))]));
    if !request.is_from_elsewhere() {
        return enter(channel, request, code, &back).await;
    }
    // Or another site could sign a visitor in as somebody else, unnoticed.
    Response::html(frame::alone(
        "Sign in",
        "",
        html! {
            p { "You have followed this link from another site. Go on only if you made it yourself." }
            form method="post" action=(PATH) data-plain {
                input type="hidden" name="back" value=(back);
                input type="hidden" name="token" value=(code);
                button.primary { "Sign in" }
            }
        },
    ))
}

pub async fn by_form(channel: Channel, request: &Request) -> Response {
    enter(channel, request, request.form.get("token"), request.form.get("back")).await
}
