-- Returns a line for each record of every app.

local lines, fields = {}, redis.call('HGETALL', STATE)
for i = 1, #fields, 2 do
  if is_record(fields[i]) then
    lines[#lines + 1] = line(fields[i], fields[i + 1])
  end
end
return lines
