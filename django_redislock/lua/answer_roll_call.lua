-- Report that a process has put all its locks back.
--   ARGV[2]  '1' if the caller has been listening without a break
--   ARGV[3]  the roll call's id
--   ARGV[4]  the process
-- Returns 1.

local id, process = ARGV[3], ARGV[4]
work_even_if_memory_is_full()
open_registry(ARGV[2])

if roll_call and roll_call.id == id and roll_call.absent > 0
    and not string.find(roll_call.answered, ',' .. process .. ',', 1, true) then
  roll_call.absent = roll_call.absent - 1
  roll_call.answered = roll_call.answered .. process .. ','
  if roll_call.absent == 0 then
    close_roll_call()
  else
    save_roll_call()
  end
end
commit()
return 1
