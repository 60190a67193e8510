//! Checks a request for a job, and turns it into the job's record and its nodes.

use gpucloud_api::link::{Blob, JobOrder};
use gpucloud_api::v1::image::Source;
use gpucloud_api::v1::job_dependency::Condition;
use gpucloud_api::v1::vm::OnPreempt;
use gpucloud_api::v1::{CreateJobRequest, CreateVmRequest};
use gpucloud_common::array::ArraySpec;
use gpucloud_common::environment::{join_variables, path_in_workdir};
use gpucloud_common::ids::{self, JobId};
use gpucloud_common::text::quoted;
use gpucloud_common::{Invalid, invalid, openssh};
use gpucloud_planner::placement::PlacementRequest;
use gpucloud_state::proto::{JobArray, JobDependency, JobInput};
use gpucloud_state::{Job, JobNode, State, Vm};
use prost::Message;
use tonic::Status;

use crate::services::request::{Call, name_or_generated, non_blank};

const MAX_RETRIES: u32 = 100;
const MAX_EARLIER_JOBS: usize = 100;
const MAX_SCRIPT_TASKS: u32 = 4096;

impl Call<CreateJobRequest> {
    /// Returns what the placement loop is to decide and commit.
    pub(super) fn new_job(&self) -> Result<PlacementRequest, Status> {
        let request = &self.message;
        check_job_request(request)?;
        let entropy = self.leader.entropy();
        let id = JobId::from_entropy(entropy);
        let name = name_or_generated("job", request.vm.as_ref().map_or("", |vm| &vm.name), "job", entropy)?;
        let array = non_blank(&request.array).map(|text| new_array(text, &name, request.count)).transpose()?;
        let (after, inputs) = self.try_read(|state| self.find_earlier_jobs(state))?;
        let order = self.new_order()?;

        let mut template = self.new_template(&name)?;
        if array.is_some() && template.spec.ports.iter().any(|port| port.host_port != 0) {
            return Err(invalid!("the tasks of an array cannot share one port of the host; give only the port in the guest, and each task gets a host port of its own").into());
        }
        let needs_pipeline_host = array.is_some() || order.has_inputs || request.mpi || request.script.is_some();
        let needs_docker = !request.container.is_empty();
        template.job = Some(JobNode { job_id: id.clone(), needs_docker, needs_pipeline_host, ..JobNode::default() });
        let nodes = self.copy_vm(template.clone(), request.count)?;
        let mut job = Job {
            id,
            name,
            tenant_id: self.tenant_id().clone(),
            order,
            gpu: template.spec.gpu().clone(),
            spot: template.spec.spot,
            ..Job::default()
        };
        if needs_pipeline_host || !after.is_empty() || request.retries > 0 {
            self.read(|state| state.check_protocol(2, "an array, a pipeline, MPI or a batch script"))?;
        }
        if self.read(|state| state.runs_protocol(2)) {
            let is_waiting = array.is_some() || !after.is_empty() || !template.volumes.is_empty();
            let template = Some(Box::new(template));
            let node_count = nodes.len() as u32;
            job = Job { template, node_count, is_waiting, after, inputs, array, retries: request.retries, ..job };
        }
        if !job.is_waiting {
            job.vm_ids = nodes.iter().map(|node| node.id.clone()).collect();
        }
        Ok(PlacementRequest::CreateJob(Box::new(job), nodes))
    }

    fn new_template(&self, name: &str) -> Result<Vm, Status> {
        let vm_request = self.message.vm.clone().unwrap_or_default();
        let suspends = vm_request.on_preempt() == OnPreempt::Suspend;
        if suspends && self.message.count > 1 {
            return Err(Status::invalid_argument("only a job with one node can be suspended; leave --on-preempt out"));
        }
        if vm_request.suspends_when_idle {
            return Err(Status::invalid_argument("an idle job is never suspended; leave --on-idle out"));
        }
        // A job always waits in the queue, and the job itself decides what happens after a preemption.
        self.new_vm(&CreateVmRequest {
            name: name.to_owned(),
            queue: true,
            on_preempt: if suspends { OnPreempt::Suspend } else { OnPreempt::Unspecified }.into(),
            ..vm_request
        })
    }

    fn new_order(&self) -> Result<JobOrder, Status> {
        let request = &self.message;
        let has_launcher = request.mpi || (request.script.is_some() && request.count > 1);
        let launcher_key = if has_launcher { openssh::generate_private_key() } else { String::new() };
        Ok(JobOrder {
            command: request.command.clone(),
            env: self.seal(&join_variables(&request.env))?,
            container: request.container.clone(),
            workdir: self.find_workdir()?,
            run: 1,
            has_inputs: !request.inputs.is_empty(),
            launcher_key: self.seal(launcher_key.as_bytes())?,
            script: self.seal(&request.script.as_ref().map(Message::encode_to_vec).unwrap_or_default())?,
            ..JobOrder::default()
        })
    }

    /// A job comes after each job whose results it reads.
    fn find_earlier_jobs(&self, state: &State) -> Result<(Vec<JobDependency>, Vec<JobInput>), Status> {
        let dependency_on = |job: &Job, condition: Condition| JobDependency {
            job_id: job.id.to_string(),
            name: job.name.clone(),
            condition: condition.into(),
            is_met: false,
        };
        let mut after = Vec::new();
        for wanted in &self.message.after {
            let condition = match Condition::try_from(wanted.condition) {
                Ok(Condition::Unspecified) => Condition::Success,
                Ok(condition) => condition,
                Err(_) => return Err(invalid!("a condition must be SUCCESS, FAILURE or ANY").into()),
            };
            after.push(dependency_on(state.compute.jobs.find(self.tenant_id(), &wanted.job)?, condition));
        }
        let mut inputs = Vec::new();
        for wanted in &self.message.inputs {
            let earlier = self.find_readable_job(state, &wanted.job)?;
            if after.iter().all(|dependency| earlier.id != dependency.job_id) {
                after.push(dependency_on(earlier, Condition::Success));
            }
            let path = path_in_workdir(&wanted.path)?;
            inputs.push(JobInput { job_id: earlier.id.to_string(), name: earlier.name.clone(), path });
        }
        Ok((after, inputs))
    }

    /// Finds the uploaded working directory, if the request has a ticket for one.
    fn find_workdir(&self) -> Result<Option<Blob>, Status> {
        if self.message.workdir_ticket.is_empty() {
            return Ok(None);
        }
        let upload = self.redeem_ticket(&self.message.workdir_ticket)?;
        if upload.source() != Source::Unspecified {
            return Err(Status::invalid_argument(
                "the ticket is not that of a working directory; upload the directory with the kind WORKDIR",
            ));
        }
        Ok(upload.root)
    }
}

fn new_array(text: &str, job_name: &str, node_count: u32) -> Result<JobArray, Invalid> {
    let ArraySpec { indexes, limit } = text.parse()?;
    let rank_suffix = if node_count > 1 { format!("-{node_count}") } else { String::new() };
    ids::check_name("task", &format!("{job_name}-{}{rank_suffix}", indexes.last().unwrap_or(&0)))?;
    Ok(JobArray { text: text.split_whitespace().collect(), indexes, limit: limit.unwrap_or(0), ..JobArray::default() })
}

fn check_job_request(request: &CreateJobRequest) -> Result<(), Invalid> {
    let CreateJobRequest { vm, command, env, container, .. } = request;
    if vm.as_ref().is_some_and(|vm| !vm.cluster.is_empty()) {
        return Err(invalid!("a job's nodes cannot join a cluster; leave the cluster out"));
    }
    if command.first().is_none_or(String::is_empty) && container.is_empty() {
        return Err(invalid!("a job needs a command, as in `gcloudctl job run --gpu any -- python train.py`"));
    }
    if command.iter().chain(env).any(|text| text.contains('\0')) {
        return Err(invalid!("an argument or a variable cannot hold a zero byte"));
    }
    // The message gives only the variable's position, because its text may be a secret.
    let has_name = |variable: &String| variable.split_once('=').is_some_and(|(name, _)| !name.is_empty());
    if let Some(position) = env.iter().position(|variable| !has_name(variable)) {
        return Err(invalid!("variable number {} is not written as NAME=VALUE", position + 1));
    }
    if container.starts_with('-') || !container.chars().all(|character| character.is_ascii_graphic()) {
        return Err(invalid!("{} is not the name of a container image", quoted(container)));
    }
    if request.retries > MAX_RETRIES {
        return Err(invalid!("--retries can be at most {MAX_RETRIES}"));
    }
    if request.after.len().max(request.inputs.len()) > MAX_EARLIER_JOBS {
        return Err(invalid!("a job can come after at most {MAX_EARLIER_JOBS} jobs; make those an array"));
    }
    if !container.is_empty() && (request.mpi || request.script.is_some()) {
        return Err(invalid!("MPI and batch scripts run directly on the VMs; leave --container out, and use --image"));
    }
    if let Some(script) = &request.script {
        if !script.text.starts_with("#!") {
            return Err(invalid!("a batch script must begin with a line such as #!/bin/bash"));
        }
        if script.tasks > MAX_SCRIPT_TASKS {
            return Err(invalid!("a batch script can have at most {MAX_SCRIPT_TASKS} tasks"));
        }
    }
    Ok(())
}
