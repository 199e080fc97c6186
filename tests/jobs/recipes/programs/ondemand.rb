# Fills in an Open OnDemand app's form and submits its job: ruby ondemand.rb [VALUE]
#
# The dashboard gives each field to submit.yml.erb as a string. The Slurm adapter of ood_core 0.31 then runs
# sbatch by its path, with --export NONE and the script on its input. The portal's PATH need not have Slurm.
require "erb"
require "open3"
require "yaml"

form = YAML.safe_load(File.read("form.yml"))
fields = form["form"].to_h { |name| [name, (ARGV[0] || form["attributes"][name]["value"]).to_s] }
native = YAML.safe_load(ERB.new(File.read("submit.yml.erb")).result_with_hash(fields))["script"]["native"]

sbatch, python = `which sbatch python`.split
flags = ["-D", Dir.pwd, "-J", "sys/dashboard/sys/app", "--export", "NONE", *native, "--parsable"]
script = "#!/bin/bash\n#{python} train.py --workers 2\n"
_, errors, status = Open3.capture3({ "PATH" => "/opt/ood/bin" }, sbatch, *flags, stdin_data: script)
abort errors unless status.success?
