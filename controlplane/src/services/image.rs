use std::collections::BTreeSet;

use gpucloud_api::link;
use gpucloud_api::v1::image::Source;
use gpucloud_api::v1::image_service_server::ImageService;
use gpucloud_api::v1::*;
use gpucloud_common::ids::{self, ImageId};
use gpucloud_common::invalid;
use gpucloud_common::text::quoted;
use gpucloud_images::built_in_manifests;
use gpucloud_planner::images::{is_forbidden, manifest_of};
use gpucloud_state::store::command::Action;
use gpucloud_state::{CLOUD, State, image_key, image_name};
use tonic::{Request, Response, Status, Streaming};

use super::Api;
use super::call::{Call, Reply, paginate};
use super::upload::Tickets;

/// By a name or an id: the tenant's own, or else a public one, or else a recipe.
pub(super) fn find_key(state: &State, tenant_id: &str, wanted: &str) -> Option<String> {
    let mut visible = state.images_of(tenant_id).chain(state.images_of(CLOUD));
    let found = visible.find(|image| !wanted.is_empty() && [&image.name, &image.id].iter().any(|it| *it == wanted));
    let recipe = || built_in_manifests().contains_key(wanted).then(|| wanted.to_owned());
    found.map(|image| image_key(&image.tenant_id, &image.name)).or_else(recipe)
}

/// Of the tenant's own images, the public ones and the recipes.
pub(super) fn visible_names<'a>(state: &'a State, tenant_id: &'a str) -> BTreeSet<&'a str> {
    let images = state.images_of(tenant_id).chain(state.images_of(CLOUD)).map(|image| &image.name);
    images.chain(built_in_manifests().keys()).map(String::as_str).collect()
}

fn require_key(state: &State, tenant_id: &str, wanted: &str) -> Result<String, Status> {
    let missing =
        || Status::not_found(format!("there is no image {}; `gcloudctl image list` shows them", quoted(wanted)));
    find_key(state, tenant_id, wanted.trim()).ok_or_else(missing)
}

fn view(state: &State, key: &str, with_packages: bool) -> Image {
    let manifest = manifest_of(state, key);
    let recipe = Image {
        name: image_name(key).to_owned(),
        source: Source::Recipe.into(),
        public: true,
        forbidden: manifest.is_some_and(|manifest| is_forbidden(state, manifest)),
        manifest: manifest.map(if with_packages { Manifest::clone } else { Manifest::without_packages }),
        ..Image::default()
    };
    let Some(image) = state.compute.images.get(key) else { return recipe };
    let public = image.tenant_id == CLOUD;
    Image {
        id: image.id.clone(),
        source: if image.id.is_empty() { Source::Built.into() } else { image.source },
        public,
        owner: if public { String::new() } else { state.owner_name(&image.into()) },
        digest: image.root.clone().unwrap_or_default().digest,
        size_mib: image.size_mib(),
        min_disk_mib: image.min_disk_mib(),
        copies: state.copies_of(image) as u32,
        create_time: gpucloud_api::timestamp_if_set(image.create_time_ms),
        ..recipe
    }
}

fn operators_only(doing: &str) -> Status {
    Status::permission_denied(format!("only an operator can {doing} a public image"))
}

#[tonic::async_trait]
impl ImageService for Api {
    type UploadStream = Tickets;
    type CaptureVmStream = Tickets;

    async fn list_images(&self, request: Request<ListImagesRequest>) -> Reply<ListImagesResponse> {
        let call = self.call(request)?;
        call.reply(|state| {
            let names = visible_names(state, call.tenant());
            let from = |first: &str| {
                let keys =
                    names.iter().filter(|name| **name >= first).filter_map(|name| find_key(state, call.tenant(), name));
                Vec::from_iter(keys).into_iter().map(|key| view(state, &key, false))
            };
            let (images, next_page_token) = paginate(&call.message.page, from, |image| image.name.clone());
            Ok(ListImagesResponse { images, next_page_token })
        })
    }

    async fn get_image(&self, request: Request<GetImageRequest>) -> Reply<Image> {
        let call = self.call(request)?;
        call.reply(|state| Ok(view(state, &require_key(state, call.tenant(), &call.message.image)?, true)))
    }

    async fn upload(&self, request: Request<Streaming<UploadRequest>>) -> Reply<Tickets> {
        let Call { leader, caller, message } = self.call(request)?;
        Call { leader, caller, message: () }.upload(message).await.map(Response::new)
    }

    async fn capture_vm(&self, request: Request<CaptureVmRequest>) -> Reply<Tickets> {
        self.call(request)?.capture().await.map(Response::new)
    }

    async fn create_image(&self, request: Request<CreateImageRequest>) -> Reply<Image> {
        let call = self.call(request)?;
        let CreateImageRequest { name, ticket, public } = &call.message;
        let id = call.commit(|_| {
            ids::check_name("image", name)?;
            if *public && !call.caller.is_operator() {
                return Err(operators_only("make"));
            }
            if !public && built_in_manifests().contains_key(name) {
                return Err(invalid!("{name} is the name of a built-in image; choose another").into());
            }
            let [tenant_id, owner_id] =
                [call.tenant(), call.user()].map(|id| if *public { CLOUD } else { id }.to_owned());
            let id = ImageId::from_entropy(call.leader.ambient.entropy()).to_string();
            match (link::Image { id, name: name.clone(), tenant_id, owner_id, ..call.redeem(ticket)? }) {
                image if image.source() != Source::Unspecified && image.is_well_formed() => {
                    Ok(Action::CreateImage(image))
                }
                _ => Err(invalid!("the ticket is not that of an image").into()),
            }
        });
        let id = id.await?;
        call.reply(|state| Ok(view(state, &require_key(state, call.tenant(), &id)?, false)))
    }

    async fn delete_image(&self, request: Request<DeleteImageRequest>) -> Reply<DeleteImageResponse> {
        let call = self.call(request)?;
        let id = call.commit(|state| {
            let key = require_key(state, call.tenant(), &call.message.image)?;
            match state.compute.images.get(&key) {
                None => Err(Status::failed_precondition(format!("{key} is a recipe that has not been built"))),
                Some(image) if image.tenant_id == CLOUD && !call.caller.is_operator() => Err(operators_only("delete")),
                Some(image) => call.caller.check_owns(state, &image.into()).map(|()| Action::DeleteImage(key)),
            }
        });
        Ok(Response::new(DeleteImageResponse { id: id.await? }))
    }
}
