//! The web console. It renders pages on the server, and calls the public API with the visitor's own token.

mod actions;
mod frame;
mod pages;
mod parts;
mod sign_in;
mod visit;
mod web;

use std::pin::Pin;

use gpucloud_api::SIGN_IN_LINK_PATH;
use gpucloud_client::Channel;
use http::StatusCode;
use tonic::body::Body;
use tonic::{Code, Status};
use visit::Visit;
use web::{Request, Response};

type Result<T> = std::result::Result<T, Status>;

#[derive(Clone, Copy, PartialEq)]
pub enum Transport {
    Tls,
    /// Plain HTTP between two loopback addresses.
    Loopback,
    Plain,
}

/// `channel` leads to the API.
pub fn handle(
    channel: Channel,
    transport: Transport,
    request: http::Request<Body>,
) -> Pin<Box<dyn Future<Output = http::Response<Body>> + Send>> {
    Box::pin(async move {
        let response = match Request::read(transport, request).await {
            Ok(request) => route(channel, &request).await.unless_known_to(&request),
            Err(refusal) => web::problem(&refusal, frame::problem(None, &refusal)),
        };
        response.finish()
    })
}

async fn route(channel: Channel, request: &Request) -> Response {
    match (request.path.as_str(), request.is_post) {
        ("/console.css", false) => Response::of("text/css", include_str!("../assets/console.css")),
        ("/console.js", false) => Response::of("text/javascript", include_str!("../assets/console.js")),
        ("/icon.svg", false) => Response::of("image/svg+xml", include_str!("../assets/icon.svg")),
        (SIGN_IN_LINK_PATH, false) => sign_in::by_link(channel, request).await,
        (sign_in::PATH, true) => sign_in::by_form(channel, request).await,
        (sign_in::PATH, false) => sign_in::form(request, ""),
        _ => match Visit::begin(channel, request).await {
            Ok(visit) => serve(&visit).await.unwrap_or_else(|it| web::problem(&it, frame::problem(Some(&visit), &it))),
            Err(refusal) if refusal.code() == Code::Unauthenticated => {
                let has_ended = request.session().is_some();
                sign_in::form(request, if has_ended { "Your session has ended." } else { "" })
                    .with(StatusCode::UNAUTHORIZED)
            }
            Err(refusal) => web::problem(&refusal, frame::problem(None, &refusal)),
        },
    }
}

async fn serve(visit: &Visit<'_>) -> Result<Response> {
    if visit.request.is_post {
        return actions::run(visit).await;
    }
    let page = pages::render(visit).await?;
    Ok(Response::html(if visit.request.is_refresh() { frame::main(&page) } else { frame::whole(visit, &page).await? }))
}
