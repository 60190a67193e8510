//! A VM's secrets and secret variables: checks them in a request, and masks them in the VM's console log.

use futures_util::stream::{self, StreamExt};
use gpucloud_api::v1::{Chunk, CreateVmRequest};
use gpucloud_common::environment::{is_variable_name, join_variables, secret_names, split_variables, texts_to_mask};
use gpucloud_common::invalid;
use gpucloud_common::masking::Masker;
use gpucloud_state::{State, Vm};
use tonic::Status;

use crate::hosts::links::ChunkStream;
use crate::services::request::{Call, internal_error};

impl<T> Call<T> {
    /// Checks that the caller has each of the secrets, and returns their names.
    pub(super) fn check_secrets(&self, state: &State, wanted: &[String]) -> Result<Vec<String>, Status> {
        let names = secret_names(wanted)?;
        match names.iter().find(|name| {
            state
                .access
                .secret_for(self.tenant_id(), Some(self.user_id()), name)
                .is_none_or(|secret| secret.name != **name)
        }) {
            Some(name) => Err(Status::not_found(format!(
                "you have no secret {name}; create it with `gcloudctl secret set {name}`"
            ))),
            None => Ok(names),
        }
    }

    pub(super) fn seal_secret_env(&self, request: &CreateVmRequest) -> Result<Vec<u8>, Status> {
        // The message gives only the variable's position, because its text may be a secret.
        let is_valid = |variable: &String| {
            !variable.contains('\0') && variable.split_once('=').is_some_and(|(name, _)| is_variable_name(name))
        };
        if let Some(position) = request.secret_env.iter().position(|variable| !is_valid(variable)) {
            return Err(invalid!("secret variable number {} is not written as NAME=VALUE", position + 1).into());
        }
        self.seal(&join_variables(&request.secret_env))
    }

    /// Masks the values that the VM's secrets have now.
    pub(super) fn mask_console_log(&self, vm: &Vm, log: ChunkStream) -> Result<ChunkStream, Status> {
        let (orders, sealed_env) = self.read(|state| {
            let vm = vm_with_secrets(state, vm);
            (state.access.secret_orders(vm), vm.spec.sealed_secret_env.clone())
        });
        let open = |sealed: &[u8]| {
            if sealed.is_empty() {
                Ok(Vec::new())
            } else {
                self.leader.keys().secrets.open(sealed).map_err(internal_error)
            }
        };
        let mut values = Vec::new();
        for order in orders {
            values.push(String::from_utf8_lossy(&open(&order.value)?).into_owned());
        }
        let mut masker = Masker::new(&texts_to_mask(&values, &split_variables(&open(&sealed_env)?)));
        let pieces = log.map(Some).chain(stream::iter([None]));
        let masked = pieces.map(move |piece| match piece {
            Some(chunk) => Ok(Chunk { data: masker.mask(&chunk?.data, false) }),
            None => Ok(Chunk { data: masker.mask(&[], true) }),
        });
        Ok(masked.boxed())
    }
}

/// The node of an ended job no longer names its secrets, but its job's template does.
fn vm_with_secrets<'a>(state: &'a State, vm: &'a Vm) -> &'a Vm {
    let job = vm.job_id().and_then(|id| state.compute.jobs.get(id));
    job.and_then(|job| state.compute.definition_of(job).template.as_deref()).unwrap_or(vm)
}

pub(super) fn has_secrets(state: &State, vm: &Vm) -> bool {
    let spec = &vm_with_secrets(state, vm).spec;
    !spec.secrets.is_empty() || !spec.sealed_secret_env.is_empty()
}
