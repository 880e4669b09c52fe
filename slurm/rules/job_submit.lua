-- The mini cluster's submit filter. It enforces the rule set that /etc/slurm/rules names, if any.

local function refuse(why)
    slurm.log_user(why)
    return slurm.ERROR
end

local rules = {}

-- As at TACC: whole nodes, so no --mem and no --gres, and no sbatch on compute nodes.
rules["whole-nodes"] = function(job)
    if job.alloc_node:find("gpu") then return refuse("sbatch is not available on compute nodes") end
    if job.min_mem_per_node or job.min_mem_per_cpu then return refuse("memory may not be requested") end
    if job.tres_per_node or job.tres_per_job then return refuse("GPUs may not be requested") end
    job.shared, job.min_mem_per_node = 0, 0
end

-- As on DelftBlue.
rules["per-cpu-memory"] = function(job)
    if not job.min_mem_per_cpu then return refuse("give memory with --mem-per-cpu") end
end

-- As at NERSC. slurm/rules/apply adds a cap of five queued jobs.
rules["account"] = function(job)
    if not job.account then return refuse("give --account") end
    if not (job.features or ""):find("gpu") then return refuse("give --constraint=gpu") end
end

-- A filter that gives jobs names of its own.
rules["renaming"] = function(job)
    job.name = "science-" .. job.user_id
end

function slurm_job_submit(job)
    local file = io.open("/etc/slurm/rules")
    local rule = file and rules[file:read("*l")]
    if file then file:close() end
    return rule and rule(job) or slurm.SUCCESS
end

function slurm_job_modify()
    return slurm.SUCCESS
end
